"""Read a vLLM source's version and requirements, and take out those that --without names."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild import files, stored
from rocmbuild.errors import CheckError, UsageError
from rocmbuild.packages import torch
from rocmbuild.sources.facts import Reader

REQUIREMENTS = "requirements/rocm.txt"
UNKNOWN_VERSION = "0.0.0"


class Project(Struct, frozen=True):
    requirements: tuple[str, ...]
    build_requirements: tuple[str, ...]

    @property
    def names(self) -> set[str]:
        return {canonicalize_name(Requirement(text).name) for text in self.requirements}


def read(tree: Path) -> Project:
    runtime = _listed(tree / REQUIREMENTS)
    system = stored.read_toml(file := tree / "pyproject.toml", "file").get("build-system")
    if not (isinstance(system, dict) and isinstance(system.get("requires"), list)):
        raise UsageError(f"{file} has no build-system.requires.", "Correct it.")
    build = [_requirement(file, str(text)) for text in system["requires"]]
    # pyproject.toml is CUDA's. ROCm's own list narrows it, but also names run-time packages.
    names = {requirement.name for requirement in build}
    if (narrower := tree / "requirements/build/rocm.txt").exists():
        build += [requirement for requirement in _listed(narrower) if requirement.name in names]
    return Project(
        _texts([r for r in runtime if r.name not in ("torch", "torchvision")]),
        _texts([r for r in build if not torch.is_vendors(r.name)]),
    )


def version(text_of: Reader, described: str | None) -> str:
    """Return a source's version by git's tags, or else by an unpacked sdist's metadata."""
    stated = None if described else re.search(r"(?m)^Version: (\S+)", text_of("PKG-INFO"))
    return described or (Version(stated[1]).public if stated else UNKNOWN_VERSION)


def require_models(tree: Path, models: Sequence[str]) -> None:
    """Raise if the source lacks one of `models`.

    The `registry` check would report the same, but only after the compile.
    """
    registry = tree / "vllm/model_executor/models/registry.py"
    text = files.read_text(registry, "file") if registry.exists() else None
    listed = models if text is None else re.findall(r'"(\w+)"', text)
    for model in models:
        if model not in listed:
            close = difflib.get_close_matches(model, listed, n=1, cutoff=0.9)
            raise CheckError(
                f"This vLLM has no model {model}.",
                f"Did you mean {close[0]}?" if close else "Use another --vllm or --check-model.",
            )


def _texts(requirements: list[Requirement]) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, requirements))))


def _listed(file: Path) -> list[Requirement]:
    return [requirement for _, _, requirement in lines(file)]


def lines(file: Path, above: Sequence[Path] = ()) -> Iterator[tuple[Path, str, Requirement]]:
    """Yield each requirement of `file` and of its included files, with its file and line."""
    if file.resolve() in above:
        raise UsageError(f"{file} includes itself.", "Correct its -r lines.")
    for line in files.read_text(file, "requirements file").splitlines():
        text = re.sub(r"(^|\s)#.*", "", line).strip()
        if text.startswith("-r "):
            yield from lines(file.parent / text[3:].strip(), (*above, file.resolve()))
        elif text and not text.startswith("-"):
            yield file, line, _requirement(file, text)


def _requirement(file: Path, text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise UsageError(f"{file}: {text} is not a requirement.", "Correct it.") from None


def narrowed(requirement: Requirement, without: Collection[str]) -> Requirement | None:
    """Return `requirement` without the packages `without`, or None if it is one of them.

    An extra counts as the package that bears its name: `streamer[azure]` is `streamer-azure`.
    """
    if canonicalize_name(requirement.name) in without:
        return None
    kept = Requirement(str(requirement))
    kept.extras = {e for e in kept.extras if canonicalize_name(f"{kept.name}-{e}") not in without}
    return kept


def leave_out(tree: Path, without: Collection[str]) -> None:
    """Rewrite the lines of ROCm's requirements files that name one of those packages."""
    for file, line, requirement in list(lines(tree / REQUIREMENTS)):
        if (kept := narrowed(requirement, without)) != requirement:
            text = files.read_text(file, "requirements file")
            new = "" if kept is None else f"{kept}\n"
            files.write(file, re.sub(rf"(?m)^{re.escape(line)}$\n?", lambda _: new, text))  # noqa: B023


def unknown(requirements: Collection[str], without: Collection[str]) -> list[str]:
    """Return the names in `without` that change none of `requirements`."""
    parsed = list(map(Requirement, requirements))
    return [name for name in without if all(narrowed(one, [name]) == one for one in parsed)]
