"""The `triton_kernels` package, which vLLM's CMake would fetch in the middle of the build."""

import os
import shutil
import zipfile
from pathlib import Path

from msgspec import Struct

from rocmbuild import files
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.sources import requirements, trees
from rocmbuild.sources.git import GitRef
from rocmbuild.sources.origins import Fetching
from rocmbuild.stacks.catalogue import Release

_IN_WHEEL = "vllm/third_party/triton_kernels/"
_IN_GIT = "python/triton_kernels/triton_kernels"
_FIX = f"Set TRITON_KERNELS_SRC_DIR to Triton's {_IN_GIT} folder."


class Copy(Struct, frozen=True):
    origin: str
    is_substitute: bool = False
    """Whether this is CUDA's copy, taken because ROCm's own couldn't be fetched."""


def users_copy() -> Path | None:
    """Return the folder that TRITON_KERNELS_SRC_DIR names, if it is set."""
    if not (named := os.environ.get("TRITON_KERNELS_SRC_DIR")):
        return None
    if not (files.expand(named) / "__init__.py").exists():
        raise UsageError(f"TRITON_KERNELS_SRC_DIR={named} has no __init__.py.", _FIX)
    return files.expand(named).absolute()


def fetch(
    context: Fetching, release: Release | None, own: Path | None, tree: Path, target: Path
) -> Copy | None:
    """Put the package in `target`. `own` is the user's copy.

    Return None if the vLLM source `tree` doesn't use the package.
    """
    if not (tree / requirements.TRITON_KERNELS).exists():
        return None
    if own:
        trees.copy(own, target)
        return Copy(f"TRITON_KERNELS_SRC_DIR ({trees.fingerprint(target)})")
    named = requirements.triton_kernels(files.read_text(tree / requirements.TRITON_KERNELS, "file"))
    # The published wheel is CUDA's, so it has the right copy only if ROCm has no pin of its own.
    if len(named) <= 1 and (origin := _from_wheel(context, release, target)):
        return Copy(f"{origin}, in place of {next(iter(named), None)}")
    if not named:
        raise UsageError(
            f"Can't tell where {requirements.TRITON_KERNELS} takes its package from.", _FIX
        )
    try:
        commit = context.git.export_folder(GitRef.parse(named[0]), _IN_GIT, target, context.upgrade)
    except FetchError:
        if origin := _from_wheel(context, release, target):
            return Copy(f"{origin}, in place of {named[0]}", is_substitute=True)
        raise
    return Copy(f"{named[0]} ({commit})")


def _from_wheel(context: Fetching, release: Release | None, target: Path) -> str | None:
    if not (release and release.wheel_sha256):
        return None
    unpacked = context.fetcher.uv.scratch / "wheel"
    with zipfile.ZipFile(context.published(release, release.wheel_sha256, "wheel")) as archive:
        archive.extractall(unpacked, [n for n in archive.namelist() if n.startswith(_IN_WHEEL)])
    shutil.move(unpacked / _IN_WHEEL, target)
    return f"vLLM {release.version}'s published wheel"
