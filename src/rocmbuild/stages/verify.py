"""`verify`: climb the ladder on the new environment."""

import platform
from importlib.metadata import version

from rocmbuild import files
from rocmbuild.checks import passed
from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.sources import trees
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import Environment, Proof, SourceTree, VllmWheel
from rocmbuild.verify import devices, gpu, ladder
from rocmbuild.wheelhouse.environment import MARKER


class Verify(BuildStage[Proof]):
    name = "verify"
    needs = ("source", "vllm", "install")
    outcome = Proof

    def inputs(self) -> Inputs:
        venv = self.made[Environment].venv
        tree, editable = self.made[SourceTree].tree / "vllm", self.settings.editable
        obstacle = devices.obstacle(self.build.view, self.build.archs)
        return {
            "environment": f"{venv.name} ({files.stamp(venv / MARKER)})",
            "modules": trees.fingerprint(tree, trees.sources_in(tree)) if editable else None,
            "models": self.settings.check_model,
            "gpu": obstacle or f"usable, on Linux {platform.release()}",
            "skipped": sorted(gpu.skipped(self.settings.skip_gpu_test)),
            "rocmbuild": version("rocmbuild"),
        }

    def stale(self, outcome: Proof) -> str | None:
        return None if passed(outcome.checks) else "a check on the GPU failed last time"

    def run(self, job: Job) -> Proof:
        checks = ladder.climb(
            job.task,
            self.made[Environment].venv,
            self.build.catalogue,
            self.build.view,
            self.settings,
            archs=self.build.archs,
            wheel_file=None if self.settings.editable else self.made[VllmWheel].wheels[0].path,
        )
        if not ladder.is_usable(checks):
            raise ladder.LadderFailed(checks, "This build was not made the current one.")
        good = sum(check.status == "ok" for check in checks)
        return Proof(summary=f"{good} of {len(checks)} rungs ok", checks=tuple(checks))
