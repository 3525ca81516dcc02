"""Read what a vLLM source requires and builds on ROCm, without running any of its code."""

import ast
import difflib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import date, timedelta
from pathlib import Path

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild import files, stored
from rocmbuild.errors import CheckError, UsageError
from rocmbuild.packages import torch
from rocmbuild.stacks.catalogue import Facts

Reader = Callable[[str], str]
"""A function that returns the text of a source file, or an empty string if it is missing."""

TRITON_KERNELS = "cmake/external_projects/triton_kernels.cmake"
# Packages that vLLM requires are often published a day or two after vLLM itself.
_GRACE = timedelta(days=3)
# torchvision's minor version was torch's plus this, up to torch 2.14.
_VISION_OFFSET = 15
REQUIREMENTS = "requirements/rocm.txt"
UNKNOWN_VERSION = "0.0.0"


def in_folder(tree: Path) -> Reader:
    return lambda name: files.read_text(tree / name, "file") if (tree / name).is_file() else ""


def read_facts(text_of: Reader, version: str, changed: date | None = None) -> Facts:
    """Return what a vLLM source needs and builds on ROCm.

    `changed` is the day on which the source's requirements last changed, if that is known.
    """
    image, listed = text_of("docker/Dockerfile.rocm_base"), text_of("requirements/build/rocm.txt")
    project = text_of("pyproject.toml")

    def argument(pattern: str) -> str | None:
        return _first(rf"(?m)^ARG {pattern}", image)

    # Each of the two ROCm files lags in some releases. pyproject.toml names CUDA's torch.
    torch = _newest(
        argument(r'TORCH_VERSION="?(\d+\.\d+)'),
        argument(r"PYTORCH_BRANCH=.*release/(\d+\.\d+)"),
        _first(r"(?m)^torch *== *(\d+\.\d+)", listed),
    ) or _first(r"""["']torch *== *(\d+\.\d+)""", project)
    if torch is None:
        raise UsageError(
            "This vLLM source doesn't say which torch it needs.",
            "rocmbuild reads that from docker/Dockerfile.rocm_base, requirements/build/rocm.txt"
            " or pyproject.toml. Check that --vllm is vLLM's source, and upgrade rocmbuild.",
        )
    vision = _newest(
        argument(r'(?:TORCHVISION_VERSION|PYTORCH_VISION_BRANCH)="?v?(\d+\.\d+)'),
        _first(r"(?m)^torchvision *== *(\d+\.\d+)", listed),
    )
    sdk = argument(r'ROCM_SDK_VERSION="?(\d+\.\d+)')
    rocm = sdk or argument(r"BASE_IMAGE=rocm/\S+?:(\d+\.\d+(?:\.\d+)?)")
    triton_url = argument(r'TRITON_REPO="?([^"\s]+)') or "https://github.com/ROCm/triton.git"
    triton_ref = argument(r'TRITON_BRANCH="?(\w+)')
    hip, host, optional = _modules(text_of("setup.py"), text_of("CMakeLists.txt"))
    return Facts(
        version=version,
        torch=torch,
        torchvision=vision or f"0.{Version(torch).minor + _VISION_OFFSET}",
        triton=argument(r'TRITON_(?:VERSION="?|BRANCH=.*release/\D*)(\d+\.\d+)'),
        triton_git=triton_ref and f"{triton_url}@{triton_ref}",
        rocm=rocm and ".".join(rocm.split(".")[:2]),
        python=_python_range(project),
        hip_modules=hip,
        host_modules=host,
        optional_modules=optional,
        triton_kernels=next(iter(triton_kernels(text_of(TRITON_KERNELS))), None),
        official_index=rocm
        and f"https://wheels.vllm.ai/rocm/{version}/rocm{rocm.replace('.', '')}/",
        exclude_newer=(changed + _GRACE).isoformat() if changed else None,
    )


def triton_kernels(cmake: str) -> list[str]:
    """Return each URL@REF that vLLM's CMake may take the package from. ROCm's comes first."""
    urls = re.findall(r'set\s*\(\s*TRITON_GIT\s+"([^"$]+)"', cmake)
    refs = re.findall(r'set\s*\(\s*\w*TRITON_KERNELS_TAG\s+"([^"$]+)"', cmake)
    found = [f"{url}@{ref}" for url, ref in zip(urls, refs, strict=False)]
    return sorted(found, key=lambda address: "/rocm/" not in address.lower())


class Project(Struct, frozen=True):
    requirements: tuple[str, ...]
    build_requirements: tuple[str, ...]

    @property
    def names(self) -> set[str]:
        return {canonicalize_name(Requirement(text).name) for text in self.requirements}


def read_project(tree: Path) -> Project:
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


def _first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _newest(*versions: str | None) -> str | None:
    return max(filter(None, versions), key=Version, default=None)


def _python_range(project: str) -> str:
    try:
        return str(
            stored.parse(tomllib.loads, project).get("project", {}).get("requires-python", "")
        )
    except ValueError as error:
        raise UsageError(f"vLLM's pyproject.toml is not valid: {error}.", "Correct it.") from None


def _modules(setup: str, cmake: str) -> tuple[tuple[str, ...], ...]:
    """Return the modules with GPU code, those without, and those that only some targets get."""
    languages = dict(re.findall(r"define_extension_target\(\s*(\w+)[^)]*?LANGUAGE\s+(\S+)", cmake))
    try:
        declared = sorted(set(_extensions(ast.parse(setup).body)))
    except SyntaxError:  # The build will report it.
        declared = []
    required = [name for name, optional in declared if not optional]
    return (
        tuple(name for name in required if languages.get(name) != "CXX"),
        tuple(name for name in required if languages.get(name) == "CXX"),
        tuple(name for name, optional in declared if optional and name in languages),
    )


def _extensions(statements: list[ast.stmt]) -> Iterator[tuple[str, bool]]:
    """Yield each extension that setup.py declares on ROCm, and whether it is optional."""
    for statement in statements:
        if isinstance(statement, ast.If):
            holds = _holds_on_rocm(statement.test)
            yield from _extensions(statement.body if holds else statement.orelse)
        elif isinstance(statement, ast.Expr):
            text = ast.unparse(statement)
            if name := _first(r"CMakeExtension\((?:name=)?'vllm\.(\w+)'", text):
                yield name, "optional=True" in text


def _holds_on_rocm(test: ast.expr) -> bool:
    """Return whether a condition in setup.py is true on ROCm.

    An unknown condition counts as false, so that no module is required wrongly.
    """
    if isinstance(test, ast.BoolOp):
        return (all if isinstance(test.op, ast.And) else any)(map(_holds_on_rocm, test.values))
    known = (
        r"_is_hip\(\)|_build_custom_ops\(\)|not _is_(?!hip)\w+\(\)|sys\.version_info >= \(3, 11\)"
    )
    return bool(re.fullmatch(known, ast.unparse(test)))


def _texts(requirements: list[Requirement]) -> tuple[str, ...]:
    return tuple(sorted(set(map(str, requirements))))


def _listed(file: Path) -> list[Requirement]:
    return [requirement for _, _, requirement in lines(file)]


def _requirement(file: Path, text: str) -> Requirement:
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise UsageError(f"{file}: {text} is not a requirement.", "Correct it.") from None
