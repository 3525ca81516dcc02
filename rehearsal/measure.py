"""What a build takes: time and memory as it runs, and its longest chain of steps afterwards."""

import contextlib
import re
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: int
    """The most that the process and all its children held at once, sampled twice a second."""


def wait(child: subprocess.Popen[bytes], log: Path) -> Cost:
    started, peak, done = time.monotonic(), [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.5):
            with contextlib.suppress(psutil.Error):
                top = psutil.Process(child.pid)
                peak.append(sum(p.memory_info().rss for p in (top, *top.children(recursive=True))))

    threading.Thread(target=sample, daemon=True).start()
    code, seconds = child.wait(), time.monotonic() - started
    done.set()
    if code:
        raise SystemExit(f"A build failed with {code}: see {log}")
    return Cost(seconds, max(peak))


def critical_path(objects: Path, ninja: Path) -> float:
    """hipify, the precompiled headers, one object and its link: the wait with cores to spare."""
    rows = [line.split("\t") for line in (objects / ".ninja_log").read_text().splitlines()[1:]]
    steps = {row[3]: (int(row[1]) - int(row[0])) / 1000 for row in rows}
    chains = []
    for output, seconds in steps.items():
        if not (match := re.fullmatch(r"CMakeFiles/(\w+)\.dir/.*\.o", output)):
            continue
        kind = "stable" if "stable" in match[1] else "full"
        headers = list(objects.glob(f"precompiled/{kind}-*.pch")) if ".hip" in output else []
        # Both sets hold hipCUB, so an object that hasn't read it has used neither.
        read = subprocess.check_output([ninja, "-C", objects, "-t", "deps", output], text=True)
        if headers and "/hipcub.hpp" in read:
            # The first objects' times include making these. On a big machine every object waits.
            making = max(_time(file) - _time(file.with_suffix(".log")) for file in headers)
            seconds = making + min(seconds, _time(objects / output) - max(map(_time, headers)))
        chains.append(seconds + steps[f"{match[1]}.abi3.so"])
    return steps["CMakeFiles/hipify_all"] + max(chains)


def _time(file: Path) -> float:
    return file.stat().st_mtime
