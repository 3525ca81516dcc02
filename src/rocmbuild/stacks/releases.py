"""What a vLLM source needs, and the catalogue's row for a release."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Meta, Struct, field
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

Series = Annotated[str, Meta(pattern=r"^\d+\.\d+$")]
Sha256 = Annotated[str, Meta(pattern=r"^[0-9a-f]{64}$")]
OLDEST = "0.22.0"


class Entry(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True, omit_defaults=True):
    """A table of the catalogue, or of the user's settings file."""


class Facts(Entry, frozen=True, kw_only=True):
    """What a vLLM source says that it needs and builds on ROCm. sources/facts.py reads these."""

    version: str
    torch: Series
    torchvision: Series
    triton: Series | None = None
    triton_git: str | None = None
    rocm: Series | None = None
    """The ROCm of vLLM's own images."""
    python: str = ""
    """The Python versions that the source supports, as a specifier."""
    hip_modules: tuple[str, ...] = ()
    host_modules: tuple[str, ...] = ()
    optional_modules: tuple[str, ...] = ()
    """The HIP modules that CMake builds for some targets only."""
    triton_kernels: str | None = None
    """Where ROCm's `triton_kernels` is, as URL@REF."""
    official_index: str | None = None
    exclude_newer: str | None = None


class Release(Facts, frozen=True, kw_only=True):
    version: Annotated[str, Meta(pattern=r"^\d+(\.\d+)+(\.post\d+|rc\d+)?$")]
    sdist_sha256: Sha256
    wheel_sha256: Sha256 | None = None
    largest_compile_gib: float = 0
    heavy_objects: dict[str, int] = field(default_factory=dict)
    transformers: str = ""
    """The versions of transformers that the release works with, if it allows more than those."""

    def __post_init__(self) -> None:
        SpecifierSet(self.transformers)

    def transformers_limit(self, extras: Sequence[str]) -> str:
        """Return the versions to resolve among. Any will do if `extras` name transformers."""
        named = {canonicalize_name(Requirement(text).name) for text in extras}
        return "" if "transformers" in named else self.transformers


def is_among(version: str, versions: str) -> bool:
    """Return whether `version` is in `versions`. A release candidate counts as its release."""
    return SpecifierSet(versions).contains(Version(version).base_version)
