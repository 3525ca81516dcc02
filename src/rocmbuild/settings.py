"""One settings model for the config file, environment variables, flags and reference page."""

import difflib
import functools
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import platformdirs
from msgspec import Meta, Struct, field

from rocmbuild import credentials, files, stored
from rocmbuild.errors import UsageError, suggest

FORMAT = 1
FILE_NAME = "rocmbuild.toml"
Tables = tuple[dict[str, object], ...]

EVERYDAY = "Everyday options"
# The headings under which --help lists the settings. Every setting is in one group.
GROUPS = {
    EVERYDAY: ("arch", "vllm", "only-for"),
    "Source": ("patch", "editable", "stock", "keep-vllm", "upgrade-source"),
    "ROCm, torch and Python": ("rocm", "torch", "torch-index", "triton", "triton-git", "python"),
    "What to compile": ("flash-attn", "rust", "attention-for", "all-kernels", "debug"),
    "Packages": ("with", "without", "bundle", "lock", "upgrade", "exclude-newer"),
    "Speed": ("jobs", "offline"),
    "Checks": ("check-model", "skip-gpu-test"),
    "Folders": ("out", "venv", "work-dir", "cache-dir"),
}

_TABLES = ("stack", "release", "signature", "recipe")
_NICKNAMES = {"strix-halo": "gfx1151", "strix-point": "gfx1150"}
# Variables that people already set for other tools. They rank just above the defaults.
_BORROWED = {"arch": "PYTORCH_ROCM_ARCH", "jobs": "MAX_JOBS"}


_signatures: Tables = ()


def users_signatures() -> Tables:
    """Return the [[signature]] tables of the settings that were loaded, for every diagnosis."""
    return _signatures


def _option(text: str, metavar: str = "", **limits: Any) -> Meta:
    return Meta(description=text, title=metavar, **limits)


class Settings(Struct, frozen=True, kw_only=True, rename="kebab"):
    arch: Annotated[
        tuple[str, ...], _option("GPU targets, such as gfx1151. Detected when left out.", "GFX")
    ] = ()
    rocm: Annotated[
        str, _option("A ROCm release such as 7.13, the folder of one, or auto.", "ROCM")
    ] = "auto"
    torch: Annotated[str, _option("auto, release, nightly, or an exact version.", "WHICH")] = "auto"
    torch_index: Annotated[
        str | None, _option("Take torch and ROCm's packages from this index instead.", "URL")
    ] = None
    triton: Annotated[
        Literal["auto", "source"], _option("auto builds Triton only if torch's is absent or fails.")
    ] = "auto"
    triton_git: Annotated[
        str | None, _option("Build Triton from here instead of the pinned commit.", "URL@REF")
    ] = None
    flash_attn: Annotated[bool, _option("Also build FlashAttention's ROCm back end.")] = False
    vllm: Annotated[
        str,
        _option(
            "A release, latest, main, a tag, a commit, pr/NUMBER, a pull request's URL, a git"
            " URL with @REF, or a folder. Default: the current build's source, if there is one.",
            "SOURCE",
        ),
    ] = "0.22.0"
    keep_vllm: Annotated[
        bool, _option("Keep the current build's source when neither --vllm nor --lock is given.")
    ] = True
    patch: Annotated[
        tuple[str, ...], _option("A patch to apply after rocmbuild's: a file or a URL.", "FILE|URL")
    ] = ()
    rust: Annotated[bool, _option("Also build vLLM's Rust parts, with this machine's cargo.")] = (
        False
    )
    stock: Annotated[bool, _option("Turn off all rocmbuild's patches and speed-ups.")] = False
    all_kernels: Annotated[
        bool, _option("Also compile the kernels that vLLM can't call, and every attention shape.")
    ] = False
    only_for: Annotated[
        tuple[str, ...],
        _option("Compile only the kernels that this recipe, model id or folder can use.", "MODEL"),
    ] = ()
    attention_for: Annotated[
        tuple[str, ...],
        _option(
            "Also compile gfx1151's attention kernels for this recipe, model id or folder.", "MODEL"
        ),
    ] = ()
    editable: Annotated[bool, _option("Install the --vllm folder in place.")] = False
    debug: Annotated[bool, _option("Keep debug information in the libraries.")] = False
    with_: Annotated[
        tuple[str, ...], _option("Another package for the environment.", "REQUIREMENT")
    ] = field(default=(), name="with")
    without: Annotated[
        tuple[str, ...], _option("An optional requirement of vLLM's to leave out.", "PACKAGE")
    ] = ()
    python: Annotated[str, _option("A Python version or interpreter.", "PYTHON")] = "3.12"
    exclude_newer: Annotated[
        str | None,
        _option(
            "Resolve packages as of this date, or none. Default: soon after the vLLM release.",
            "DATE",
        ),
    ] = None
    lock: Annotated[
        Path | None, _option("Repeat the build that this pylock.toml records.", "FILE")
    ] = None
    upgrade: Annotated[bool, _option("Resolve again, and fetch a git ref or a patch again.")] = (
        False
    )
    upgrade_source: Annotated[
        bool, _option("Fetch a git ref or a patch again, and keep the other pins.")
    ] = False
    offline: Annotated[bool, _option("Use only what is in the caches.")] = False
    jobs: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        _option("Compile jobs. Default: what cores and free memory allow.", "N"),
    ] = None
    check_model: Annotated[
        tuple[str, ...],
        _option("A model architecture that the build must support and run.", "NAME"),
    ] = ("MiniCPMV4_6ForConditionalGeneration",)
    skip_gpu_test: Annotated[
        tuple[str, ...],
        _option(
            "Skip this test of the gpu check, or the answer check. * matches any text.", "NAME"
        ),
    ] = ()
    bundle: Annotated[bool, _option("Put every dependency in the wheelhouse.")] = False
    out: Annotated[Path, _option("The wheelhouse: the output folder for wheels.", "DIR")] = Path(
        "wheelhouse"
    )
    venv: Annotated[
        Path | None,
        _option("The environment to check, to install into, or (for all) a link to make.", "DIR"),
    ] = None
    work_dir: Annotated[Path, _option("Where environments, compile trees and logs go.", "DIR")] = (
        field(default_factory=lambda: platformdirs.user_data_path("rocmbuild"))
    )
    cache_dir: Annotated[Path, _option("Where downloads and compiler output are kept.", "DIR")] = (
        field(default_factory=lambda: platformdirs.user_cache_path("rocmbuild"))
    )

    # Tables from the config file. The modules that use these entries validate them.
    stack: Tables = ()
    release: Tables = ()
    signature: Tables = ()
    recipe: Tables = ()
    disk_gib: dict[str, object] = {}

    given: frozenset[str] = frozenset()
    """The names of the settings that the user set explicitly."""

    @property
    def given_arch(self) -> tuple[str, ...]:
        """Return `arch`, unless it was only borrowed from another tool's variable."""
        return self.arch if "arch" in self.given else ()


class Option(Struct, frozen=True):
    """One setting, as the command line and the reference page show it."""

    name: str
    attribute: str
    help: str
    metavar: str
    kind: Literal["flag", "list", "value"]
    is_path: bool

    @property
    def variable(self) -> str:
        return "ROCMBUILD_" + self.name.upper().replace("-", "_")


@functools.cache
def options() -> list[Option]:
    found = []
    for info in msgspec.structs.fields(Settings):
        for meta in getattr(info.type, "__metadata__", ()):
            kind = info.type.__origin__
            found.append(
                Option(
                    name=info.encode_name,
                    attribute=info.name,
                    help=meta.description,
                    metavar=meta.title or "|".join(getattr(kind, "__args__", ())),
                    kind="flag" if kind is bool else "list" if "tuple" in str(kind) else "value",
                    is_path="Path" in str(kind),
                )
            )
    return found


def load(flags: Mapping[str, object], config: Path | None = None) -> Settings:
    """Return the settings. Each of these overrides those before it: the defaults, other tools'
    variables, the user's own file, this folder's file or `config`, ROCMBUILD_*, and `flags`."""
    global _signatures
    here = Path.cwd()
    _refuse_misspelt_variables()
    chosen = config or os.environ.get("ROCMBUILD_CONFIG")
    file = here / files.expand(chosen or FILE_NAME)
    own = platformdirs.user_config_path("rocmbuild") / FILE_NAME
    in_own = _read(own) if own.exists() and own.resolve() != file.resolve() else {}
    in_file = _read(file) if chosen or file.exists() else {}
    # Tables are merged; a later entry replaces an earlier one of the same name.
    for name in _TABLES:
        if isinstance(first := in_own.get(name), list) and isinstance(in_file.get(name), list):
            in_file[name] = first + in_file[name]
    if all(isinstance(values.get("disk-gib"), dict) for values in (in_own, in_file)):
        in_file["disk-gib"] = in_own["disk-gib"] | in_file["disk-gib"]
    layers: list[tuple[str, Path, Mapping[str, object]]] = [
        *(
            (variable, here, {name: os.environ.get(variable)})
            for name, variable in _BORROWED.items()
        ),
        (str(own), own.parent, in_own),
        (str(file), file.parent, in_file),
        *((o.variable, here, {o.name: os.environ.get(o.variable)}) for o in options()),
        *((f"--{name}", here, {name: value}) for name, value in flags.items()),
    ]
    given = {
        name: (origin, folder, value)
        for origin, folder, values in layers
        for name, value in values.items()
        if value not in (None, "", ())
    }
    borrowed = {name for name, (origin, _, _) in given.items() if origin in _BORROWED.values()}
    merged = {"out": str(here / "wheelhouse"), "given": given.keys() - borrowed} | {
        name: _tidy(name, value, folder) for name, (_, folder, value) in given.items()
    }
    try:
        read = msgspec.convert(merged, Settings, strict=False, dec_hook=files.decode_path)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `$.")
        name = re.split(r"[\[`.]", place)[0]
        origin, _, value = given[name]
        fix = next((f"{o.name}: {o.help}" for o in options() if o.name == name), "")
        raise UsageError(f"{origin}: {value!r} is not valid for {name}. {problem}.", fix) from None
    _signatures = read.signature
    # Compilers and CMake follow links, so every layer has to use the real paths of these folders.
    return msgspec.structs.replace(
        read, work_dir=read.work_dir.resolve(), cache_dir=read.cache_dir.resolve()
    )


def arch_names(texts: Iterable[str], *, strict: bool = False) -> tuple[str, ...]:
    """Return the GPUs that `texts` name, in any case and with any separator, or by nickname.

    With `strict`, raise ValueError for a word that can't be a GPU's name.
    """
    words = re.findall(r"[^\s,;]+", re.sub(r"strix[ _]", "strix-", " ".join(texts).lower()))
    names = tuple(dict.fromkeys(_NICKNAMES.get(word, word) for word in words))
    for name in names:
        if strict and not re.fullmatch(r"gfx[0-9a-f]{3,5}", name):
            raise ValueError(f"{name} is not the name of a GPU, such as gfx1151")
    return names


def _refuse_misspelt_variables() -> None:
    known = ["ROCMBUILD_CONFIG", *(option.variable for option in options())]
    for name in os.environ.keys() - known:
        if name.startswith("ROCMBUILD_"):
            stems = [variable.removeprefix("ROCMBUILD_") for variable in known]
            for close in difflib.get_close_matches(name.removeprefix("ROCMBUILD_"), stems, 1, 0.75):
                raise UsageError(f"There is no setting {name}.", f"Did you mean ROCMBUILD_{close}?")


def _read(file: Path) -> dict[str, Any]:
    table = stored.read_toml(file, "settings file")
    if not str(version := table.pop("format", FORMAT)).isdecimal():
        raise UsageError(f"{file}: format = {version!r} is no number.", f"Write format = {FORMAT}.")
    if int(version) != FORMAT:
        raise UsageError(f"{file} has format {version!r}, not {FORMAT}.", "Upgrade rocmbuild.")
    known = [info.encode_name for info in msgspec.structs.fields(Settings)]
    known.remove("given")
    values = {key.lower().replace("_", "-"): value for key, value in table.items()}
    for key in values.keys() - known:
        raise UsageError(f"{file}: there is no setting named {key}.", suggest(key, known))
    return values


def _tidy(name: str, value: Any, folder: Path) -> Any:
    """Return `value` in normalised form. Relative paths are resolved against `folder`."""
    option = next((o for o in options() if o.name == name), None)
    if option is None:
        return value
    if option.kind == "flag":
        words = {"yes": True, "on": True, "no": False, "off": False}
        return words.get(str(value).strip().lower(), value)
    items = value if isinstance(value, list | tuple) else [value]
    if option.kind == "value" and items is value:
        return value
    if name == "python" and isinstance(value, float):  # TOML reads 3.10 as 3.1.
        raise UsageError(f"python = {value} is a number.", 'Quote it, as in python = "3.12".')
    texts = [credentials.with_encoded_login(str(item).strip()) for item in items]
    if name == "patch":
        if isinstance(value, str):  # A variable separates them with colons.
            texts = re.findall(r"https?://[^/]*[^:?]*(?:\?(?:[^:]|:(?=\d))*)?|[^:]+", texts[0])
        texts = [t if re.match("https?://", t) else _absolute(t, folder) for t in texts]
    elif name == "vllm" and _is_source_word(texts[0], folder):
        texts = [re.sub(r"^(?:(?:pr|pull)[/# -]?|#)", "pr/", texts[0].lower())]
    elif option.is_path or (name in ("vllm", "rocm", "python") and _names_path(texts[0], folder)):
        texts = [_absolute(text, folder) for text in texts]
    elif name == "arch":
        texts = sorted(arch_names(texts))
    elif name == "check-model":
        texts = sorted(set(re.findall(r"[^\s,;]+", " ".join(texts))))
    elif name == "skip-gpu-test":
        texts = sorted(set(re.findall(r"[^\s,;]+", " ".join(texts).lower().replace("-", "_"))))
    elif name == "without":
        texts = sorted(
            set(re.findall(r"[^\s,;]+", re.sub(r"[-_.]+", "-", " ".join(texts).lower())))
        )
    elif name in ("only-for", "attention-for"):
        texts = sorted({model for text in texts for model in _models(text, folder)})
    elif name == "with":
        texts = sorted(set(texts))
    elif name == "rocm":
        texts = [re.sub(r"^(?:rocm)?[ -]?v?(\d+\.\d+)(?:\.\d+)*$", r"\1", texts[0].lower())]
    elif name == "vllm":
        texts = [re.sub(r"^[vV](?=\d[\w.]*$)", "", texts[0])]
    elif name in ("torch", "triton", "exclude-newer"):
        texts = [texts[0].lower().removeprefix("torch==")]
    elif name == "torch-index":
        url = texts[0] if "://" in texts[0] else (folder / files.expand(texts[0])).as_uri()
        folder_url, mark, query = url.partition("?")
        texts = [f"{folder_url.rstrip('/')}/{mark}{query}"]
    return texts if option.kind == "list" else texts[0]


def _absolute(text: str, folder: Path) -> str:
    return os.path.normpath(folder / files.expand(text))


def _models(text: str, folder: Path) -> list[str]:
    """Return the recipes, ids and absolute folders in `text`, which commas may separate."""
    if text and Path(path := _absolute(text, folder)).exists():
        return [path]
    if "," in text:
        return [model for part in text.split(",") for model in _models(part.strip(), folder)]
    if text.startswith(("~", ".", "/")):
        return [_absolute(text, folder)]
    return [re.sub(r"^https?://(huggingface|hf)\.co/", "", text).rstrip("/")] if text else []


def _is_source_word(text: str, folder: Path) -> bool:
    """Return whether `text` is latest, main or a pull request, and not a checkout of that name."""
    is_word = re.fullmatch(r"latest|main|(?:(?:pr|pull)[/# -]?|#)\d+", text, re.IGNORECASE)
    return bool(is_word) and not (folder / text / "setup.py").exists()


def _names_path(text: str, folder: Path) -> bool:
    if "://" in text or text.startswith("git@"):
        return False
    plain_word = re.fullmatch(r"auto|(rocm|python|v)?-?\d[\d.]*", text, re.IGNORECASE)
    return "/" in text or text[:1] in ("~", ".") or (not plain_word and (folder / text).is_dir())
