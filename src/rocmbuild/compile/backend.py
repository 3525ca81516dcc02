"""Run a build backend or Ninja, follow its progress, and try the wheel in a scratch environment."""

import functools
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rocmbuild import files, stored
from rocmbuild.engine.stage import Job
from rocmbuild.errors import CompileError, counted
from rocmbuild.events import Progress
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.process import Argv, Task
from rocmbuild.shipped import shipped
from rocmbuild.verify.prober import Prober

_NINJA_LINE = re.compile(r"\[(\d+)/(\d+)\] (.*)")
_MAYBE_MEMORY = re.compile(r"(?i)killed|memory|alloc|signal 9|code=137")
_CCACHE_FAILED = "rocmbuild: ccache doesn't work: "
_ENOUGH_TO_TELL = 12

Heavy = Callable[[], dict[str, int]]
"""Called once CMake has run. Returns each slow object's compile time, where 1 is typical."""


class NinjaProgress:
    """Turns Ninja's status lines into progress events."""

    def __init__(self, task: Task, heavy: Heavy = dict) -> None:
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


def build_wheel(
    job: Job,
    what: str,
    venv: Path,
    project: Path,
    env: Mapping[str, str],
    *,
    editable: bool = False,
    heavy: Heavy = dict,
    trace: Path | None = None,
) -> Path:
    """Build `project` with its own backend in `venv`, and return the wheel's path in scratch."""
    config = project / "pyproject.toml"
    system = stored.read_toml(config, "file").get("build-system", {}) if config.exists() else {}
    backend = system.get("build-backend", "setuptools.build_meta:__legacy__")
    hook, out = "build_editable" if editable else "build_wheel", files.fresh(job.scratch / "dist")
    argv = [venv / "bin/python", shipped("build") / "call_backend.py", backend, hook, out]
    run(job, what, lambda jobs: [*argv, *filter(None, [trace])], project, env, heavy)
    return next(out.glob("*.whl"))


def run(
    job: Job,
    what: str,
    command: Callable[[int], Argv],
    folder: Path,
    env: Mapping[str, str],
    heavy: Heavy = dict,
) -> None:
    """Run `command(jobs)`, retrying with half the jobs whenever a compiler runs out of memory."""
    jobs = int(env["MAX_JOBS"])
    while True:
        progress, limited = NinjaProgress(job.task, heavy), {**env, "MAX_JOBS": str(jobs)}
        result = job.task.run(
            command(jobs), env=limited, cwd=folder, on_line=progress, timeout=math.inf
        )
        if result.ok:
            return
        if jobs == 1 or not progress.ran_out_of_memory():
            raise CompileError(
                f"{what} didn't compile.",
                "Fix the error above and run the same command again: what is compiled is kept.",
                output=result.tail,
            )
        jobs //= 2
        fewer = counted(jobs, "job")
        job.task.note(f"A compiler ran out of memory. Going on with {fewer}.", warning=True)


def keep(job: Job, wheel: Path) -> Pin:
    """Copy a finished wheel from scratch to the stage's output folder, and return its pin."""
    return Pin.of_wheel(files.copy(wheel, job.out / wheel.name))


def with_wheel(job: Job, venv: Path, wheel: Path, env: Mapping[str, str] | None = None) -> Prober:
    """Return a prober for an environment in scratch that has `wheel` and the packages of `venv`."""
    uv, trial = job.fetcher.uv, files.fresh(job.scratch / "trial")
    uv.make_venv(Python(venv / "bin/python", ""), trial)
    uv.install(trial, "--no-deps", "--offline", wheel)
    # Links, and not a .pth file, since libraries find one another by relative paths.
    for package in venv.glob("lib/*/site-packages/*"):
        link = trial / package.relative_to(venv)
        if not link.exists() and package.name != "__pycache__":
            link.symlink_to(package)
    return Prober(job.task, trial, env or {})
