"""`verify`: run the checks on the new environment."""

from importlib.metadata import version
from pathlib import Path

from rocmbuild import files
from rocmbuild.builds import record
from rocmbuild.builds.environment import MARKER
from rocmbuild.checks import Check, known_faults, passed, standing_checks
from rocmbuild.engine.stage import Inputs, Job, Keyed, Reason
from rocmbuild.host import gpus
from rocmbuild.host.view import HostView
from rocmbuild.pipeline.outcomes import CheckResults, Environment, SourceTree, VllmWheel
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.settings import Settings
from rocmbuild.sources import trees
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.verify import gpu, run


class _Inputs(Inputs, frozen=True):
    environment: Keyed[Path]
    modules: str | None
    """For an editable build, a hash of the code that runs from the user's folder."""
    wheel: Path | None
    targets: tuple[str, ...]
    models: tuple[str, ...]
    skipped: list[str]
    stock: bool
    gpu: Keyed[HostView]
    catalogue: Keyed[Catalogue]
    rocmbuild: str
    earlier: Keyed[tuple[Check, ...]]
    """Not in the cache key: `stale` runs the stage if these hold a failure or a new fault."""
    force: Keyed[bool]
    """Not in the cache key: a failure is never reused."""
    tolerated: tuple[str, ...] | None = None


class Verify(BuildStage[_Inputs, CheckResults]):
    name = "verify"
    needs = ("source", "vllm", "install")
    reasons = (
        Reason(("environment",), "the environment is new, or its packages have changed"),
        Reason(("skipped",), "--skip-gpu-test names other tests"),
    )
    outcome = CheckResults

    def inputs(self) -> _Inputs:
        request, venv, wheel = self.request, self.made[Environment].venv, self.made[VllmWheel]
        folder, obstacle = request.origin.in_place, gpu.obstacle(request.view, request.archs)
        live = folder and [trees.fingerprint(folder / "vllm"), *map(files.stamp, wheel.files)]
        release = request.catalogue.matching(self.made[SourceTree].version)
        return _Inputs(
            environment=Keyed(venv, f"{venv.name} ({files.stamp(venv / MARKER)})"),
            modules=files.digest(live) if live else None,
            wheel=None if folder else wheel.wheels[0].path,
            targets=request.archs,
            models=request.checked_models,
            skipped=sorted(gpu.skipped(self.settings.skip_gpu_test)),
            stock=self.settings.stock,
            gpu=Keyed(request.view, obstacle or gpus.describe_gpus(request.view, request.archs)),
            catalogue=Keyed(request.catalogue, files.digest(release)),
            rocmbuild=version("rocmbuild"),
            earlier=Keyed(self._earlier()),
            force=Keyed(request.force),
            tolerated=request.tolerated,
        )

    def stale(self, outcome: CheckResults) -> str | None:
        if not passed((*outcome.checks, *self._earlier())):
            return "a check failed last time"
        if {*known_faults(self._earlier())} - {*known_faults(outcome.checks)}:
            return "a later check found a known fault"
        lacked_memory = any(check.lacked_memory for check in outcome.checks)
        return "a check ran out of memory last time" if lacked_memory else None

    def _earlier(self) -> tuple[Check, ...]:
        is_bisect = self.request.tolerated is not None
        return () if is_bisect else record.checks_of(self.made[Environment].venv)

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> CheckResults:
        skip, cache = tuple(inputs.skipped), job.context.cache
        found = run.run_checks(
            job.task,
            inputs.environment.value,
            inputs.catalogue.value,
            inputs.gpu.value,
            Settings(skip_gpu_test=skip, cache_dir=cache),
            archs=inputs.targets,
            wheel_file=inputs.wheel,
            models=inputs.models,
            stock=inputs.stock,
            tolerated=inputs.tolerated,
        )
        checks = standing_checks(inputs.earlier.value, found)
        if not (run.is_usable(checks) or inputs.force.value):
            raise run.ChecksFailed(checks, "")
        good = sum(check.status == "ok" for check in checks)
        return CheckResults(summary=f"{good} of {len(checks)} checks ok", checks=checks)
