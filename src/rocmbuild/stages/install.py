"""`install`: the run-time environment, from our wheels and the lock."""

from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.host.resources import GIB
from rocmbuild.sources import pins
from rocmbuild.sources.pins import Pin
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import (
    AmdsmiWheel,
    Environment,
    FlashAttnWheel,
    Resolved,
    TritonWheels,
    VllmWheel,
)
from rocmbuild.wheelhouse import environment


class Install(BuildStage[Environment]):
    name = "install"
    needs = ("resolve", "triton", "amdsmi", "flash-attn", "vllm")
    waits_for_downloads = True
    outcome = Environment

    def inputs(self) -> Inputs:
        return {"python": self.made[Resolved].python, "packages": pins.identities(self.packages())}

    def disk(self) -> int:
        return GIB

    def run(self, job: Job) -> Environment:
        packages, venv = self.packages(), environment.place(self.build.workspace, job.digest)
        marker = environment.make(self.supply(job), self.made[Resolved].python, venv, packages)
        vllm = venv.glob("lib/*/site-packages/vllm/*.so")
        return Environment(
            summary=f"{len(packages)} packages",
            files=(marker, venv / "bin/python", *vllm),
            venv=venv,
        )

    def packages(self) -> list[Pin]:
        """The lock's, with ours added or in their place."""
        by_name = {pin.name: pin for pin in self.made[Resolved].lock.runtime}
        for kind in (TritonWheels, AmdsmiWheel, FlashAttnWheel, VllmWheel):
            if kind in self.made:
                by_name |= {pin.name: pin for pin in self.made[kind].wheels}
        return list(by_name.values())
