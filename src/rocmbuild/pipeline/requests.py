"""Validate and interpret the build settings, before anything is fetched."""

import re
from collections.abc import Sequence
from datetime import date

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from rocmbuild.credentials import redact, without_credentials
from rocmbuild.errors import UsageError, suggest
from rocmbuild.packages import vendor
from rocmbuild.packages.torch import TorchWanted
from rocmbuild.settings import Settings
from rocmbuild.sources.git import GitRef
from rocmbuild.stacks.choice import Choice
from rocmbuild.stacks.releases import Facts, is_among

_OURS = ("vllm", "torch", "torchvision", "amdsmi", "flash-attn", *vendor.TRITONS)


def check_extras(requirements: Sequence[str]) -> None:
    """Raise an error for any requirement that --with can't add."""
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
    added = {canonicalize_name(Requirement(text).name) for text in settings.with_}
    for name in settings.without:
        if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
            raise UsageError(f"--without {name} is not a package's name.", "Give the name alone.")
        if name in (*_OURS, "transformers") or vendor.is_vendors(name):
            raise UsageError(f"vLLM can't run without {name}.", f"Leave out --without {name}.")
        if name in added:
            raise UsageError(f"--with and --without both name {name}.", "Leave one out.")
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
    every_kernel = [
        name for name in ("all_kernels", "stock", "editable") if getattr(settings, name)
    ]
    if settings.only_for and every_kernel:
        other = every_kernel[0].replace("_", "-")
        raise UsageError(
            f"--only-for leaves kernels out, and --{other} compiles them all.", "Leave one out."
        )
    if settings.editable and (settings.patch or settings.bundle):
        raise UsageError(
            "--editable uses your folder as it is, so it goes with neither --patch nor --bundle.",
            "Apply the patch to the folder yourself, or leave out --editable.",
        )


def require_python(vllm: Facts, python: str) -> None:
    if not is_among(python, vllm.python):
        raise UsageError(
            f"vLLM {vllm.version} needs Python {vllm.python}, not {python}.",
            "Pass another --python.",
        )


def torch(settings: Settings, choice: Choice, vllm: Facts) -> TorchWanted:
    stack, which = choice.stack, settings.torch
    if which == "auto":
        which = "release" if stack.index else "nightly"
    elif which not in ("release", "nightly"):
        which = _exact(which, stack.rocm, vllm)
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
        torch=vllm.torch,
        torchvision=vllm.torchvision,
        index=index.replace("{family}", choice.family),
        release_index=releases and releases.replace("{family}", choice.family),
        nightlies_ended=stack.nightlies_ended if nightly and not settings.torch_index else None,
    )


def _exact(text: str, rocm: str, vllm: Facts) -> str:
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(
            f"--torch {text} is not a version.", suggest(text, ("auto", "release", "nightly"))
        ) from None
    if f"{version.major}.{version.minor}" != vllm.torch:
        raise UsageError(
            f"vLLM {vllm.version} needs torch {vllm.torch}, not {text}.", "Leave out --torch."
        )
    if version.local and not f"{version.local}.".startswith(f"rocm{rocm}."):
        raise UsageError(
            f"torch {text} is not a build for ROCm {rocm}.",
            "Pass the --rocm that it was built for, or leave out --torch.",
        )
    return str(version)
