"""Which folders of the cache are rocmbuild's, and so may be deleted."""

import json
from pathlib import Path

from rocmbuild import files

# `objects` is no longer written, but a cache may still have it.
_FOLDERS = ("built", "ccache", "downloads", "git", "indexes", "objects", "triton", "uv")
_MARKER = "rocmbuild-cache.json"


def claim_cache(cache: Path) -> None:
    """Note which of our folder names were free. Any other was somebody's before, and stays so."""
    if not (cache / _MARKER).exists():
        ours = [name for name in _FOLDERS if not (cache / name).exists()]
        files.write_json(cache / _MARKER, {"format": 1, "folders": ours})


def our_folders(cache: Path) -> list[Path]:
    marker = cache / _MARKER
    ours = json.loads(marker.read_text())["folders"] if marker.exists() else ()
    return [cache / name for name in _FOLDERS if name in ours and (cache / name).exists()]
