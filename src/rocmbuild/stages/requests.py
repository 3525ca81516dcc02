"""Make sense of what was asked for, before anything is fetched."""

from collections.abc import Sequence
from datetime import date
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from rocmbuild.credentials import redact, without_credentials
from rocmbuild.errors import UsageError, suggest
from rocmbuild.packages import vendor
from rocmbuild.packages.torch_choice import TorchWanted
from rocmbuild.settings import FILE_NAME, Settings
from rocmbuild.sources.git import GitRef
from rocmbuild.sources.origins import Folder, Origin, Published, Repository
from rocmbuild.stacks.catalogue import Catalogue, Release
from rocmbuild.stacks.choose import Choice

_OURS = ("vllm", "torch", "torchvision", "amdsmi", "flash-attn", *vendor.TRITONS)


def check_extras(requirements: Sequence[str]) -> None:
    """Refuse what --with can't add."""
    for text in requirements:
        try:
            name = Requirement(text).name.lower().replace("_", "-")
        except InvalidRequirement:
            raise UsageError(
                f"--with {text} is not a requirement.", "Write one, as in --with 'soundfile>=0.12'."
            ) from None
        if redact(plain := without_credentials(text)) != plain:
            raise UsageError(
                f"--with {text} has a secret in its address, which the lock would keep.",
                "Put the login in ~/.netrc, or download the file and name that.",
            )
        if name in _OURS:
            raise UsageError(
                f"--with can't replace {name}, which is part of the build.",
                "See --vllm, --torch, --triton and --flash-attn.",
            )


def check(settings: Settings) -> None:
    check_extras(settings.with_)
    if settings.exclude_newer not in (None, "none"):
        try:
            date.fromisoformat(settings.exclude_newer or "")
        except ValueError:
            raise UsageError(
                f"--exclude-newer {settings.exclude_newer} is not a date.",
                "Write it as 2026-06-01, or none.",
            ) from None
    if settings.triton_git:
        GitRef.parse(settings.triton_git)
    if settings.upgrade and (settings.lock or settings.offline):
        other = "--lock" if settings.lock else "--offline"
        raise UsageError(f"--upgrade and {other} contradict each other.", "Leave one out.")
    if settings.upgrade_source and settings.offline:
        raise UsageError("--upgrade-source and --offline contradict each other.", "Leave one out.")
    if settings.editable and (settings.patch or settings.bundle):
        raise UsageError(
            "--editable uses your folder as it is, so it goes with neither --patch nor --bundle.",
            "Apply the patch to the folder yourself, or leave out --editable.",
        )


def origin(settings: Settings, catalogue: Catalogue) -> Origin:
    if settings.vllm.startswith("/"):
        folder = Path(settings.vllm)
        if not (folder / "setup.py").is_file() or not (folder / "requirements/rocm.txt").is_file():
            raise UsageError(
                f"{folder} is not vLLM's source: it has no setup.py and requirements/rocm.txt.",
                "Point --vllm at the top of a checkout.",
            )
        ours = (settings.work_dir, settings.cache_dir, settings.out, folder / FILE_NAME)
        return Folder(folder.resolve(), ours, settings.editable)
    if settings.editable:
        raise UsageError("--editable needs a folder.", "Clone vLLM, and pass --vllm FOLDER.")
    if GitRef.is_one(settings.vllm):
        return Repository(GitRef.parse(settings.vllm))
    return Published(catalogue.release(settings.vllm))


def torch(settings: Settings, choice: Choice, release: Release) -> TorchWanted:
    stack, which = choice.stack, settings.torch
    if which == "auto":
        which = "release" if stack.index else "nightly"
    elif which not in ("release", "nightly"):
        which = _exact(which, stack.rocm, release)
    nightly = which == "nightly" or vendor.night_of(which)
    index = settings.torch_index or (stack.nightly_index if nightly else stack.index)
    if index is None:
        raise UsageError(
            f"ROCm {stack.rocm} has no torch {'nightlies' if nightly else 'release'}.",
            "Leave out --torch, or pass --torch-index.",
        )
    releases = settings.torch_index or stack.index
    return TorchWanted(
        which=which,
        rocm=stack.rocm,
        torch=release.torch,
        torchvision=release.torchvision,
        index=index.replace("{family}", choice.family),
        release_index=releases and releases.replace("{family}", choice.family),
    )


def _exact(text: str, rocm: str, release: Release) -> str:
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(
            f"--torch {text} is not a version.", suggest(text, ("auto", "release", "nightly"))
        ) from None
    if f"{version.major}.{version.minor}" != release.torch:
        raise UsageError(
            f"vLLM {release.version} needs torch {release.torch}, not {text}.", "Leave out --torch."
        )
    if version.local and not f"{version.local}.".startswith(f"rocm{rocm}."):
        raise UsageError(
            f"torch {text} is not a build for ROCm {rocm}.",
            "Pass the --rocm that it was built for, or leave out --torch.",
        )
    return str(version)
