"""Find ROCm headers that a compile took from another ROCm than the build's own."""

import re
from pathlib import Path

from rocmbuild.compile import trace
from rocmbuild.compile.toolchain import Toolchain
from rocmbuild.errors import HostError

# The folders that ROCm's libraries install below an include folder.
_ROCM_HEADER = re.compile(
    r"(?P<folder>.*?)/(amd_comgr|amd_smi|hip|hip(blas|cub|fft|rand|solver|sparse)[\w-]*|hsa|miopen"
    r"|rccl|roc(blas|prim|rand|solver|sparse|tracer|wmma)|rocm-core|rocm_smi|thrust)/.+"
)


def require_own(toolchain: Toolchain, objects: Path) -> None:
    """Raise an error if a compile in the folder `objects` read another ROCm's headers.

    Mixed headers often compile without a word, and then disagree with the libraries at run time.
    """
    rocm = toolchain.rocm
    # The compile tree and torch have folders named hip too.
    own = [rocm.root / "include", toolchain.venv, objects.parent]
    own = [folder.resolve() for folder in own + [rocm.root] * (rocm.layout == "amd")]
    records = trace.compiled_in(objects).values()
    read = sorted({(objects / name).resolve() for record in records for name in record.files})
    outside = (file for file in read if not any(map(file.is_relative_to, own)))
    found = (_ROCM_HEADER.fullmatch(str(file)) for file in outside)
    if foreign := [match for match in found if match and "include" in Path(match["folder"]).parts]:
        folder = foreign[0]["folder"]
        raise HostError(
            f"The compiler took ROCm headers such as {foreign[0][0]} from {folder}, but this build"
            f" uses ROCm {rocm.version} at {rocm.root}. Headers of two ROCm releases don't mix.",
            f"Remove the other ROCm's headers from {folder}, or choose a --rocm that has them all.",
        )
