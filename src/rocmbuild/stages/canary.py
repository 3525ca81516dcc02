"""`canary`: build and load a tiny HIP extension, so that a broken toolchain shows in seconds."""

from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.errors import CheckError
from rocmbuild.shipped import shipped
from rocmbuild.sources import trees
from rocmbuild.stages import building
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import CanarySang
from rocmbuild.stages.toolchain import Toolchain
from rocmbuild.verify import devices, gpu
from rocmbuild.verify import wheel as wheel_rung
from rocmbuild.verify.probing import ProbeFailed, Prober
from rocmbuild.wheels import contents

_SOURCE = shipped("build") / "canary"
_FIX = "The compiler and torch don't work together. Run rocmbuild doctor, or try another --rocm."


class Canary(BuildStage[CanarySang]):
    name = "canary"
    needs = ("resolve", "venv", "torch")
    outcome = CanarySang

    def inputs(self) -> Inputs:
        source = trees.fingerprint(_SOURCE, trees.sources_in(_SOURCE))
        return {**Toolchain(self.build).inputs(), "canary": source}

    def run(self, job: Job) -> CanarySang:
        toolchain, archs, project = Toolchain(self.build), self.build.archs, job.scratch / "canary"
        trees.mirror(_SOURCE, project, trees.sources_in(_SOURCE))
        toolchain.write_cmake_file(job.scratch)
        wheel = building.build_wheel(
            job,
            "The canary, a tiny HIP extension,",
            toolchain.venv,
            project,
            toolchain.environment(),
        )
        check = wheel_rung.judge(contents.of_wheel(wheel), archs, None)
        if check.status != "ok":
            raise CheckError(f"The canary compiled, but {check.detail}.", _FIX)
        with building.on_trial(self.supply(job).uv, toolchain.venv, wheel, {}) as prober:
            try:
                prober.ask("canary_module", list[float], values=[], factor=1)
            except ProbeFailed as failure:
                raise CheckError(
                    f"The canary compiled, but doesn't load: {failure}.",
                    _FIX,
                    output=failure.output,
                ) from None
            ran = not devices.obstacle(self.build.view, archs) and _runs(prober)
        return CanarySang(summary=f"compiles and loads; {'runs on' if ran else 'not run on a'} GPU")


def _runs(prober: Prober) -> bool:
    """A failure only warns: it is likely the driver's, and the build may be for later."""
    try:
        got = prober.ask(
            "canary_module", list[float], seconds=gpu.SECONDS, values=[1, -2], factor=3
        )
        fault = gpu.mismatch(got, [3, -6])
    except ProbeFailed as failure:
        fault = str(failure)
    if fault:
        prober.task.note(
            f"The canary fails on this GPU: {fault}. See rocmbuild doctor.", warning=True
        )
    return not fault
