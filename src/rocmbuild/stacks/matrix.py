"""List the CI jobs: one for each ROCm release, GPU target and vLLM source."""

from collections.abc import Sequence
from itertools import product

from msgspec import Struct

from rocmbuild.errors import UsageError, suggest
from rocmbuild.settings import Settings
from rocmbuild.stacks.catalogue import Catalogue, Facts, Stack
from rocmbuild.stacks.choice import StackQuery, require_known_targets

_NEWEST = ("latest", "main")


class Cell(Struct, frozen=True):
    name: str
    rocm: str
    arch: str
    compiler: str
    image: str
    """An image that has the ROCm to compile with. Empty for the pip SDK, which needs none."""
    warning: str
    vllm: str
    """The value of --vllm. Empty only if a setting or a lock names the source."""


class LeftOut(Struct, frozen=True):
    name: str
    reason: str


class MatrixSource(Struct, frozen=True):
    name: str
    """What the names of its jobs say: a release or main, and nothing for the settings' source."""
    facts: Facts | None
    """The source's needs. None if they aren't known, and then every ROCm is tried."""
    vllm: str = ""
    """The value of --vllm for its jobs."""


def of_settings(
    settings: Settings, known: Catalogue, facts: Facts | None, also: Sequence[str], sdk_only: bool
) -> tuple[list[Cell], list[LeftOut]]:
    """Return `cells` for the settings' source, which needs `facts`, and for the sources `also`."""
    is_named = "vllm" in settings.given or settings.lock
    facts = facts or (known.newest if settings.vllm in _NEWEST else None)
    sources = {"": MatrixSource("", facts, "" if is_named else settings.vllm)}
    for name in (text.strip().lower().removeprefix("v") for text in also):
        if not (row := known.newest if name in _NEWEST else known.releases.get(name)):
            raise UsageError(
                f"--also {name} is not known.", suggest(name, (*_NEWEST, *known.releases))
            )
        vllm = name if name == "main" else row.version
        sources[vllm] = MatrixSource(vllm, row, vllm)
    return cells(known, [*sources.values()], settings.rocm, settings.given_arch, sdk_only=sdk_only)


def cells(
    catalogue: Catalogue,
    sources: Sequence[MatrixSource],
    rocm: str = "auto",
    archs: Sequence[str] = (),
    *,
    sdk_only: bool = False,
) -> tuple[list[Cell], list[LeftOut]]:
    """Return the CI jobs to run, and the jobs that are left out.

    As with `all`, a ROCm release that is known to fail is built only if `rocm` names it.
    """
    require_known_targets(archs, catalogue)
    named = rocm != "auto"
    if named and rocm not in catalogue.stacks:
        raise UsageError(f"ROCm {rocm} is not in the catalogue.", suggest(rocm, catalogue.stacks))
    stacks = [catalogue.stacks[rocm]] if named else list(catalogue.stacks.values())
    included, left_out = [], []
    for source, stack, arch in product(sources, stacks, archs or catalogue.pins.matrix_targets):
        name = f"vllm-{source.name}-" * bool(source.name) + f"rocm{stack.rocm}-{arch}"
        query = StackQuery((arch,), source.facts, catalogue)
        if reason := _objection(stack, query, named=named, sdk_only=sdk_only):
            left_out.append(LeftOut(name, reason))
        else:
            image = (stack.image if stack.compiler == "system" else None) or ""
            warning = query.objection(stack) or ""
            included.append(
                Cell(name, stack.rocm, arch, stack.compiler, image, warning, source.vllm)
            )
    if not included:  # GitHub fails a workflow whose matrix is empty, and doesn't say why.
        reasons = "; ".join(f"{cell.name}: {cell.reason}" for cell in left_out)
        raise UsageError(f"No job is left ({reasons}).", "Choose another --rocm or --arch.")
    return included, left_out


def _objection(stack: Stack, query: StackQuery, *, named: bool, sdk_only: bool) -> str | None:
    if (query.lack(stack) or not named) and (objection := query.objection(stack)):
        return objection
    return "it needs a system ROCm" if sdk_only and stack.compiler == "system" else None
