"""The compiled modules that a vLLM wheel has to hold."""

from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from rocmbuild import stored

# A file in the dist-info folder of our vLLM wheels.
LIST_IN_WHEEL = "rocmbuild-modules.json"
# Every vLLM has these kernels, under the first name up to 0.23 and under the second since.
_FAMILIES = (
    ("_C", "_C_stable_libtorch"),
    ("_moe_C", "_moe_C_stable_libtorch"),
    ("_rocm_C", "_rocm_C"),
)


class Modules(Struct, frozen=True):
    hip: tuple[str, ...]
    host: tuple[str, ...] = ()
    without: tuple[str, ...] = ()
    """Packages that the user left out, and that the environment may therefore lack."""
    format: int = 1


def listed(text: bytes) -> Modules | None:
    """Return the modules that the text of a wheel's list names. RECORD's check finds damage."""
    try:
        return stored.decode(text, Modules, Path(LIST_IN_WHEEL))
    except stored.Unreadable:
        return None


def installed(info: Path) -> Modules | None:
    """Return the modules that an installed wheel lists in its dist-info folder `info`."""
    return stored.recall(info / LIST_IN_WHEEL, Modules)


def of_any_version(present: Collection[str]) -> Modules:
    """Return what to require of a wheel of an unknown version, which has the modules `present`."""
    return Modules(
        tuple(old if old in present and new not in present else new for old, new in _FAMILIES)
    )
