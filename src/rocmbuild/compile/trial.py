"""Test a wheel in a scratch environment, leaving the build environment unchanged."""

from collections.abc import Mapping
from pathlib import Path

from rocmbuild import files
from rocmbuild.engine.stage import Job
from rocmbuild.packages.uv import Python
from rocmbuild.verify.prober import Prober


def with_wheel(job: Job, venv: Path, wheel: Path, env: Mapping[str, str] | None = None) -> Prober:
    """Return a prober for an environment in scratch that has `wheel` and the packages of `venv`."""
    uv, trial = job.supply.uv, files.fresh(job.scratch / "trial")
    uv.make_venv(Python(venv / "bin/python", ""), trial)
    uv.install(trial, "--no-deps", "--offline", wheel)
    # Links, and not a .pth file, since libraries find one another by relative paths.
    for package in venv.glob("lib/*/site-packages/*"):
        link = trial / package.relative_to(venv)
        if not link.exists() and package.name != "__pycache__":
            link.symlink_to(package)
    return Prober(job.task, trial, env or {})
