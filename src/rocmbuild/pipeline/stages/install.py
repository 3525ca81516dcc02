"""`install`: create the run-time environment from the built wheels and the lock."""

from rocmbuild.builds import environment
from rocmbuild.engine.stage import Inputs, Job, Keyed, Outcomes
from rocmbuild.packages import pins
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.pipeline.outcomes import (
    AmdsmiWheel,
    Environment,
    FlashAttnWheel,
    Resolved,
    TritonWheels,
    VllmWheel,
)
from rocmbuild.pipeline.request import BuildStage


class _Inputs(Inputs, frozen=True):
    python: Python
    packages: Keyed[list[Pin]]


class Install(BuildStage[_Inputs, Environment]):
    name = "install"
    needs = ("resolve", "triton", "amdsmi", "flash-attn", "vllm")
    waits_for_downloads = True
    outcome = Environment

    def inputs(self) -> _Inputs:
        packages = runtime_packages(self.made)
        listed = Keyed(packages, pins.identities(packages))
        return _Inputs(python=self.made[Resolved].python, packages=listed)

    def stale(self, outcome: Environment) -> str | None:
        damaged = environment.damaged_packages(outcome.venv)
        return f"these packages differ from their wheels: {', '.join(damaged)}" if damaged else None

    def disk(self) -> int:
        return self.request.disk.install

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> Environment:
        packages, workspace = inputs.packages.value, job.context.workspace
        build_id = environment.id_of(inputs.python.version, packages)
        venv = environment.place(workspace, build_id)
        with environment.staged(job.fetcher, inputs.python, venv, packages, again=job.force):
            pass  # The `verify` stage checks it.
        if not job.force:
            for other in (workspace.current_link, *workspace.envs.glob("build-*")):
                environment.share_bytecode(other, venv)
        vllm = venv.glob("lib/*/site-packages/vllm/*.so")
        return Environment(
            summary=f"{len(packages)} packages, as the build {build_id}",
            files=(venv / environment.MARKER, venv / "bin/python", *vllm),
            venv=venv,
            build_id=build_id,
        )


def runtime_packages(made: Outcomes) -> list[Pin]:
    """Return the lock's run-time packages, with the built wheels added or substituted."""
    by_name = {pin.name: pin for pin in made[Resolved].lock.runtime}
    for kind in (TritonWheels, AmdsmiWheel, FlashAttnWheel, VllmWheel):
        if kind in made:
            by_name |= {pin.name: pin for pin in made[kind].wheels}
    return list(by_name.values())
