"""Tell CMake, through build/cmake/left_out.cmake, which kernels the chosen models need."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from rocmbuild import files
from rocmbuild.kernels.families import Family
from rocmbuild.wheels.kernels import LEFT_OUT, Shape

SHAPES_PATCH = "omit-attention-shapes.patch"
_FOLDER = "rocmbuild-kernels"
# A row of the table: head size, query heads, KV heads, window, query length, type and page size.
_ROW = re.compile(r"\{HeadDim::k(\d+), (\d+), (\d+), \d+, \d+, Dtype::\w+, (\d+),")
_LARGE_PAGE = 128  # The patch has this figure too.


def leave_out(tree: Path, families: Sequence[Family]) -> list[str]:
    """Leave `families` out of the compile, and return the names of those that `tree` has."""
    sources = [f"/{name}" for name in files.below(tree / "csrc")] if families else []
    present = [family for family in families if any(map(family.holds, sources))]
    lines = []
    for family in present:
        reason = (
            f"It is one of {family.kernels}, which were {LEFT_OUT}. Add a model that needs them"
            " with another --only-for, or build without that option."
        )
        lines += [f'rocmbuild_leave_out([=[{one}]=] "{reason}")\n' for one in family.sources]
    if lines:
        files.write(tree / _FOLDER / "only-for.cmake", "".join(lines))
    return [family.kernels for family in present]


def choose_shapes(tree: Path, wanted: Collection[Shape]) -> tuple[list[Shape], list[Shape]]:
    """Choose among the shapes of gfx1151's attention. Return those to build, and the others."""
    rows = _ROW.findall(files.read_text(tree / "csrc/rocm/rdna_decode_configs.h", "source"))
    known = {Shape(int(s), int(q), int(kv), int(page) >= _LARGE_PAGE) for s, q, kv, page in rows}
    built = sorted(known.intersection(wanted))
    names = (f"{s.head_size}_{s.query_heads}_{s.kv_heads}_{s.large_pages:d}" for s in built)
    files.write(
        tree / _FOLDER / "shapes.cmake", f"set(ROCMBUILD_ATTENTION_SHAPES {' '.join(names)})\n"
    )
    return built, sorted(known.difference(wanted))
