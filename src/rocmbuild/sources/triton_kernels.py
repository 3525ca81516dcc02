"""The `triton_kernels` package, which vLLM's CMake would clone in the middle of the build."""

import os
import re
import shutil
import zipfile
from pathlib import Path

from rocmbuild import files
from rocmbuild.errors import UsageError
from rocmbuild.sources import trees
from rocmbuild.sources.git import GitRef
from rocmbuild.sources.origins import Fetching
from rocmbuild.stacks.catalogue import Release

_CMAKE = "cmake/external_projects/triton_kernels.cmake"
_IN_WHEEL = "vllm/third_party/triton_kernels/"
_FIX = "Set TRITON_KERNELS_SRC_DIR to Triton's python/triton_kernels/triton_kernels folder."


def users_copy() -> Path | None:
    """Return the folder that TRITON_KERNELS_SRC_DIR names, if it is set."""
    if not (named := os.environ.get("TRITON_KERNELS_SRC_DIR")):
        return None
    if not (Path(named).expanduser() / "__init__.py").exists():
        raise UsageError(f"TRITON_KERNELS_SRC_DIR={named} has no __init__.py.", _FIX)
    return Path(named).expanduser()


def fetch(
    means: Fetching, release: Release | None, own: Path | None, tree: Path, target: Path
) -> str | None:
    """Put the package in `target`, and return where it came from.

    Return None if the vLLM source `tree` doesn't use the package. `own` is the user's copy.
    """
    if not (tree / _CMAKE).exists():
        return None
    if own:
        trees.copy(own, target)
        return f"TRITON_KERNELS_SRC_DIR ({trees.fingerprint(target)})"
    named, scratch = _named_by(files.read_text(tree / _CMAKE, "file")), means.supply.uv.scratch
    if release and release.wheel_sha256:
        with zipfile.ZipFile(means.published(release, release.wheel_sha256, "wheel")) as archive:
            inside = [name for name in archive.namelist() if name.startswith(_IN_WHEEL)]
            archive.extractall(scratch / "wheel", inside)
        shutil.move(scratch / "wheel" / _IN_WHEEL, target)
        return f"vLLM {release.version}'s published wheel, in place of {named}"
    if named is None:
        raise UsageError(f"Can't tell where {_CMAKE} takes triton_kernels from.", _FIX)
    commit = means.git.commit(named, newest=means.upgrade).hash
    means.git.export(named.url, commit, scratch / "triton")
    shutil.move(scratch / "triton/python/triton_kernels/triton_kernels", target)
    return f"{named} ({commit})"


def _named_by(cmake: str) -> GitRef | None:
    """Where there is a choice, ROCm's branch comes first."""
    url = re.search(r'set\s*\(\s*TRITON_GIT\s+"([^"]+)"', cmake)
    ref = re.search(r'set\s*\(\s*\w*TRITON_KERNELS_TAG\s+"([^"]+)"', cmake)
    return GitRef.parse(f"{url[1]}@{ref[1]}") if url and ref else None
