"""Parse a compile's output for progress, ccache failures and out-of-memory kills."""

import functools
import re
import time
from collections.abc import Callable

from rocmbuild.events import Progress
from rocmbuild.process import Task

_NINJA_LINE = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_MAYBE_MEMORY = re.compile(r"(?i)killed|memory|alloc|signal 9|code=137")
_CCACHE_FAILED = "rocmbuild: ccache doesn't work: "
_ENOUGH_TO_TELL = 12


class NinjaProgress:
    """Turns Ninja's status lines into progress events.

    `heavy` is called once CMake has run. It returns each slow object's compile time, relative to a
    typical object.
    """

    def __init__(self, task: Task, heavy: Callable[[], dict[str, int]] = dict) -> None:
        self._task, self._heavy = task, functools.cache(heavy)
        self._started, self._weight_done = time.monotonic(), 0
        self._about_memory: list[str] = []
        self._warned = False

    def __call__(self, line: str) -> None:
        if match := _NINJA_LINE.match(line):
            self._advance(int(match[1]), int(match[2]), match[3])
        elif line.startswith(_CCACHE_FAILED) and not self._warned:
            self._warned, reason = True, line.removeprefix(_CCACHE_FAILED)
            self._task.note(f"Compiling without ccache, which fails: {reason}", warning=True)
        elif _MAYBE_MEMORY.search(line):
            self._about_memory.append(line)

    def ran_out_of_memory(self) -> bool:
        """Return whether a compiler ran out of memory, however much output came after that."""
        from rocmbuild import diagnose  # Imported late: a run with nothing to do doesn't need it.

        findings = diagnose.of_output("\n".join(self._about_memory)).findings
        return any(finding.kind == "compiler-oom" for finding in findings)

    def _advance(self, done: int, total: int, step: str) -> None:
        heavy, left = self._heavy(), None
        self._weight_done += heavy.pop(step.rpartition("/")[2], 1)
        if step.startswith("Building") and self._weight_done >= _ENOUGH_TO_TELL:
            # The last step is a link. The build may also never compile some slow objects.
            slowest = sorted(heavy.values(), reverse=True)[: max(total - done - 1, 0)]
            weight_left = total - done + sum(weight - 1 for weight in slowest)
            left = (time.monotonic() - self._started) / self._weight_done * weight_left
        self._task.emit(Progress("compiling", done, total, "objects", left))
