"""Track which folders of the cache belong to rocmbuild, and so may be deleted."""

from pathlib import Path
from typing import Any

from rocmbuild import files, stored

# `objects` is no longer written, but a cache may still have it.
_FOLDERS = ("built", "ccache", "downloads", "git", "indexes", "objects", "triton", "uv")
_MARKER = "rocmbuild-cache.json"


def claim_cache(cache: Path) -> None:
    """Record which cache folders rocmbuild owns. It never owns a folder that existed before."""
    if not (cache / _MARKER).exists():
        ours = [name for name in _FOLDERS if not (cache / name).exists()]
        files.write_json(cache / _MARKER, {"format": 1, "folders": ours})


def our_folders(cache: Path) -> list[Path]:
    ours = (stored.recall(cache / _MARKER, dict[str, Any]) or {}).get("folders", [])
    return [cache / name for name in _FOLDERS if name in ours and (cache / name).exists()]
