"""What one shared library needs, and which GPUs it has code for."""

from collections import Counter
from typing import IO

from elftools.common.exceptions import ELFError
from msgspec import Struct
from packaging.version import Version

from rocmbuild.wheels import bundles

ELF_MAGIC = b"\x7fELF"


class Library(Struct, frozen=True):
    path: str
    archs: tuple[str, ...] = ()
    kernels: int = 0
    """The number of kernels for the target that has the most."""
    kernels_by_arch: dict[str, int] = {}
    needed: tuple[str, ...] = ()
    runpath: tuple[str, ...] = ()
    glibc: str | None = None
    cuda: bool = False
    external_code: bool = False
    """Whether the library's GPU code is stored beside it, in AMD's .kpack files."""
    damage: str | None = None

    def runs_on(self, arch: str) -> bool:
        return any(bundles.covers(target, arch) for target in self.archs)


def read(path: str, file: IO[bytes]) -> Library:
    try:
        return _read(path, file)
    except (ELFError, ValueError, OverflowError, OSError) as error:
        return Library(path, damage=f"it is not a whole ELF file ({error})")
    except bundles.DamagedBundle as error:
        return Library(path, damage=f"its GPU code is damaged: {error}")


def _read(path: str, file: IO[bytes]) -> Library:
    # Here, since a run with nothing to do reads no library.
    from elftools.elf.dynamic import DynamicSection
    from elftools.elf.elffile import ELFFile
    from elftools.elf.gnuversions import GNUVerNeedSection

    needed: list[str] = []
    runpath: list[str] = []
    versions: list[str] = []
    kernels: Counter[str] = Counter()
    sections = list(ELFFile(file).iter_sections())
    names = {section.name for section in sections}
    external = ".rocm_kpack_ref" in names
    for section in sections:
        if isinstance(section, DynamicSection):
            for tag in section.iter_tags():
                needed += [tag.needed] if hasattr(tag, "needed") else []
                runpath += (getattr(tag, "runpath", "") or getattr(tag, "rpath", "")).split(":")
        elif isinstance(section, GNUVerNeedSection):
            versions += [aux.name for _, wanted in section.iter_versions() for aux in wanted]
        elif section.name == ".hip_fatbin" and not external:
            kernels = bundles.count_kernels(file, section["sh_offset"], section["sh_size"])
    glibcs = [name.removeprefix("GLIBC_") for name in versions if name.startswith("GLIBC_2.")]
    return Library(
        path,
        archs=tuple(sorted(kernels)),
        kernels=max(kernels.values(), default=0),
        kernels_by_arch=dict(kernels),
        needed=tuple(needed),
        runpath=tuple(filter(None, runpath)),
        glibc=max(glibcs, key=Version, default=None),
        cuda=".nv_fatbin" in names,
        external_code=external,
    )
