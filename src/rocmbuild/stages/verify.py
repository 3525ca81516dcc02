"""`verify`: run the checks on the new environment."""

import platform
from importlib.metadata import version
from pathlib import Path

from rocmbuild import files
from rocmbuild.checks import passed
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.sources import trees
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import Environment, Proof, SourceTree, VllmWheel
from rocmbuild.verify import devices, gpu, ladder
from rocmbuild.wheelhouse.environment import MARKER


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


class Verify(BuildStage[_Inputs, Proof]):
    name = "verify"
    needs = ("source", "vllm", "install")
    outcome = Proof

    def inputs(self) -> _Inputs:
        request, venv, wheel = self.request, self.made[Environment].venv, self.made[VllmWheel]
        folder, obstacle = request.origin.in_place, devices.obstacle(request.view, request.archs)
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
            gpu=Keyed(request.view, obstacle or f"usable, on Linux {platform.release()}"),
            catalogue=Keyed(request.catalogue, files.digest(release)),
            rocmbuild=version("rocmbuild"),
        )

    def stale(self, outcome: Proof) -> str | None:
        return None if passed(outcome.checks) else "a check on the GPU failed last time"

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> Proof:
        skip, cache = tuple(inputs.skipped), job.means.cache
        checks = ladder.climb(
            job.task,
            inputs.environment.value,
            inputs.catalogue.value,
            inputs.gpu.value,
            Settings(skip_gpu_test=skip, cache_dir=cache),
            archs=inputs.targets,
            wheel_file=inputs.wheel,
            models=inputs.models,
            stock=inputs.stock,
        )
        if not ladder.is_usable(checks):
            raise ladder.LadderFailed(checks, "This build was not made the current one.")
        good = sum(check.status == "ok" for check in checks)
        return Proof(summary=f"{good} of {len(checks)} checks ok", checks=tuple(checks))
