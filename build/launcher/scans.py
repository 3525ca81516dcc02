"""Hash a source file, and find the files that it includes or embeds.

A HIP source reads thousands of the same headers as the next one, so the launchers of a build
folder share their results. A result is valid until the file's size, mtime or ctime changes.
"""

import contextlib
import functools
import hashlib
import marshal
import os
import re
import time
from collections.abc import Iterable

Scan = tuple[str, list[str], list[str], list[str]]
"""The hash; the headers looked for beside the file first; the other headers; the embedded files."""

_SHARED = "precompiled/scans"
_INCLUDED = re.compile(rb'include(?:_next)?[ \t]*(?:"([^"\n]+)|<([^>\n]+))')
_ASKED = re.compile(rb'__has_include(?:_next)?[ \t]*\([ \t]*[<"]([^>"\n]+)')
# The compiler doesn't list a file that only the assembler reads.
_EMBEDDED = re.compile(rb'\.incbin[ \t]*\\?"([^"\\\n]+)')
# A file that is saved twice within one tick of the file system's clock keeps its times.
_SETTLED_NS = 2 * 10**9


def of(names: Iterable[str]) -> dict[str, Scan]:
    shared, found, now, grown = _shared(), {}, time.time_ns(), False
    for name in names:
        status = os.stat(name)
        stamp = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        if (known := shared.get(name)) and known[0] == stamp:
            found[name] = known[1]
            continue
        found[name] = _scan(name)
        if abs(now - status.st_ctime_ns) > _SETTLED_NS:
            shared[name], grown = (stamp, found[name]), True
    if grown:
        os.makedirs(os.path.dirname(_SHARED), exist_ok=True)
        with open(draft := f"{_SHARED}.{os.getpid()}", "wb") as file:
            file.write(marshal.dumps(shared))
        os.replace(draft, _SHARED)
    return found


@functools.cache
def _shared() -> dict[str, tuple[tuple[int, int, int], Scan]]:
    with contextlib.suppress(OSError, EOFError, ValueError, TypeError), open(_SHARED, "rb") as file:
        return dict(marshal.loads(file.read()))
    return {}


def _scan(name: str) -> Scan:
    with open(name, "rb") as file:
        text = file.read()
    included = _INCLUDED.findall(text)
    beside = [*(quoted for quoted, _ in included if quoted), *_ASKED.findall(text)]
    return (
        hashlib.sha256(text).hexdigest(),
        list(map(os.fsdecode, beside)),
        [os.fsdecode(angled) for _, angled in included if angled],
        list(map(os.fsdecode, _EMBEDDED.findall(text))),
    )
