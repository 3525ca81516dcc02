"""The results that each stage passes to later stages."""

from pathlib import Path

from rocmbuild import stored
from rocmbuild.checks import Check
from rocmbuild.engine.stage import Outcome
from rocmbuild.kernels.families import Kernels
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.sources.trees import Hashes
from rocmbuild.stacks.layouts import Rocm
from rocmbuild.wheelhouse.lock import Lock
from rocmbuild.wheelhouse.manifest import Manifest


class SourceTree(Outcome, frozen=True):
    tree: Path
    version: str
    identity: str
    """The sdist's hash, the commit, or a folder's fingerprint."""
    contents: str
    """The fingerprint of the patched tree."""
    stamps: str
    commit: str | None
    patches: dict[str, str]
    fixes: tuple[str, ...]
    """The names of the applied patches that are rocmbuild's own fixes."""
    omitted: tuple[str, ...]
    """The families of kernels that aren't compiled."""
    triton_kernels: Path | None
    triton_kernels_origin: str
    triton_kernels_contents: str | None
    requirements: tuple[str, ...]
    build_requirements: tuple[str, ...]
    triton_kernels_is_substitute: bool = False
    without_unknown: tuple[str, ...] = ()
    """The names given to --without that the source doesn't require directly."""
    kernels: Kernels | None = None

    def hashes(self) -> Hashes:
        return stored.read(self.files[0], Hashes, None)


class Resolved(Outcome, frozen=True):
    python: Python
    lock: Lock
    only_cache_asked: bool = False
    """Whether the lock's lacking extras were only looked for in the cache, under --offline."""


class BuildVenv(Outcome, frozen=True):
    venv: Path


class Compilers(Outcome, frozen=True):
    rocm: Rocm
    cxx: Path
    versions: dict[str, str]
    programs: str


class Wheels(Outcome, frozen=True):
    """Wheels that rocmbuild built for the run-time environment."""

    wheels: tuple[Pin, ...]


class TritonWheels(Wheels, frozen=True):
    built_from: str | None = None
    """The git URL and commit, if Triton was built from git."""


class AmdsmiWheel(Wheels, frozen=True):
    pass


class FlashAttnWheel(Wheels, frozen=True):
    pass


class VllmWheel(Wheels, frozen=True):
    pass


class CanaryResult(Outcome, frozen=True):
    pass


class Environment(Outcome, frozen=True):
    venv: Path
    build_id: str


class CheckResults(Outcome, frozen=True):
    checks: tuple[Check, ...]


class Published(Outcome, frozen=True):
    manifest: Manifest
    wheel: Path | None
    """None for an editable build, which has no wheel that works on another machine."""
