"""The parts of the cache that other programs fill, and which of them are in use."""

from pathlib import Path

from rocmbuild import files
from rocmbuild.owned import Ledger

_FILLED_BY_OTHERS = ("ccache", "downloads/by-address", "triton/.triton", "triton/checks", "uv")


def kernels_of(cache: Path, venv: Path | None) -> Path:
    """Return Triton's cache for the servers that run from `venv`."""
    return cache / "triton" / f"serve-{files.digest(venv and venv.resolve())}"


def claim_cache(cache: Path, *more: Path) -> None:
    """Record the folders that other programs will fill. One that exists already is only used."""
    for folder in (*(cache / name for name in _FILLED_BY_OTHERS), *more):
        Ledger(cache, "cache").take(folder)


def kernels_in_use() -> set[Path]:
    """Return the Triton caches of the running processes."""
    import psutil  # Imported late, for a quick start.

    variables = (one.info["environ"] or {} for one in psutil.process_iter(["environ"]))
    return {Path(found) for one in variables if (found := one.get("TRITON_CACHE_DIR"))}
