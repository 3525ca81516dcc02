"""Run a project's build backend or Ninja, with fewer jobs if memory runs out."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from rocmbuild import files, stored
from rocmbuild.compile.progress import NinjaProgress
from rocmbuild.engine.stage import Job
from rocmbuild.errors import CompileError
from rocmbuild.packages.pins import Pin
from rocmbuild.process import Argv
from rocmbuild.shipped import shipped
from rocmbuild.words import counted

Heavy = Callable[[], dict[str, int]]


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
