"""`venv`: the build environment, with CMake, Ninja and vLLM's own build requirements."""

from rocmbuild import files
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.packages import pins
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.pipeline.outcomes import BuildVenv, Resolved
from rocmbuild.pipeline.request import BuildStage


class _Inputs(Inputs, frozen=True):
    python: Python
    packages: Keyed[tuple[Pin, ...]]
    family: str | None


class Venv(BuildStage[_Inputs, BuildVenv]):
    name = "venv"
    needs = ("resolve",)
    outcome = BuildVenv

    def inputs(self) -> _Inputs:
        resolved = self.made[Resolved]
        return _Inputs(
            python=resolved.python,
            packages=Keyed(resolved.lock.build, pins.identities(resolved.lock.build)),
            family=self.request.sdk_family,
        )

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> BuildVenv:
        python, packages, uv = inputs.python, inputs.packages.value, job.fetcher.uv
        workspace = job.context.workspace
        venv = workspace.ledger.claim(workspace.envs / f"build-{job.digest}")
        files.remove(venv)
        uv.make_venv(python, venv)
        public = job.fetcher.installable((pin for pin in packages if not pin.vendor), python)
        uv.sync(python, venv, public, again=job.force)
        (venv / "complete").touch()
        tools = [pin for pin in packages if pin.name in ("cmake", "ninja")]
        versions = ", ".join(f"{pin.name} {pin.version}" for pin in tools)
        return BuildVenv(
            summary=f"Python {python.version}, {versions}",
            files=(venv / "complete", venv / "bin/python"),
            venv=venv,
        )
