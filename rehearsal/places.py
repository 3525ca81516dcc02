"""Where the rehearsal keeps its roots, stand-ins and caches: outside the checkout."""

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import platformdirs

from rocmbuild import files

CHECKOUT = Path(__file__).resolve().parent.parent
HOME = Path(
    os.environ.get("REHEARSAL_HOME") or platformdirs.user_cache_path("rocmbuild-rehearsal")
).resolve()
CACHE = HOME / "cache"
# Held while roots and stand-ins are made, since another rehearsal may need the same ones.
MAKING_LOCK = HOME / "making.lock"


def say(text: str) -> None:
    print(f"rehearsal: {text}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def making(folder: Path, what: str) -> Iterator[Path]:
    """Yield a draft folder, which becomes `folder` once it is whole."""
    say(f"making {what}")
    started, draft = time.monotonic(), files.fresh(folder.with_name(f"{folder.name}.draft"))
    yield draft
    draft.rename(folder)
    say(f"made {what} in {time.monotonic() - started:.0f} s")
