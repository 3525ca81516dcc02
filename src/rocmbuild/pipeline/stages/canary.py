"""`canary`: build and load a tiny HIP extension, so that a broken toolchain shows in seconds."""

from rocmbuild.compile import backend, trace
from rocmbuild.compile.toolchain import Toolchain
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.errors import CheckError, CompileError
from rocmbuild.host.view import HostView
from rocmbuild.pipeline.outcomes import CanaryResult
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.shipped import shipped
from rocmbuild.sources import trees
from rocmbuild.verify import gpu
from rocmbuild.verify.prober import ProbeFailed, Prober
from rocmbuild.verify.wheel import judge_contents
from rocmbuild.wheels import contents

_SOURCE = shipped("build") / "canary"
_FIX = "The compiler and torch don't work together. Run rocmbuild doctor, or try another --rocm."


class _Inputs(Inputs, frozen=True):
    toolchain: Toolchain
    canary: str
    view: Keyed[HostView]
    """Not in the cache key: it only decides whether to run on a GPU, which can't fail the stage."""


class Canary(BuildStage[_Inputs, CanaryResult]):
    name = "canary"
    needs = ("resolve", "venv", "torch")
    runs_beside = True
    outcome = CanaryResult

    def inputs(self) -> _Inputs:
        source, view = trees.fingerprint(_SOURCE), Keyed(self.request.view)
        return _Inputs(toolchain=self.toolchain(), canary=source, view=view)

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> CanaryResult:
        toolchain, project = inputs.toolchain, job.scratch / "canary"
        archs = toolchain.targets
        trees.copy(_SOURCE, project)
        toolchain.write_cmake_file(job.scratch)
        toolchain.write_launcher_file(job, job.scratch)
        what, env = "The canary, a tiny HIP extension,", toolchain.environment(job)
        try:
            wheel = backend.build_wheel(job, what, toolchain.venv, project, env)
        except CompileError:
            trace.require_own(toolchain, project / "build")  # That would be the error's cause.
            raise
        trace.require_own(toolchain, project / "build")
        check = judge_contents(contents.of_wheel(wheel), archs, None)
        if check.status != "ok":
            raise CheckError(f"The canary compiled, but {check.detail}.", _FIX)
        prober = backend.with_wheel(job, toolchain.venv, wheel)
        problem = "The canary compiled, but doesn't load"
        prober.require("canary_module", list[float], problem, _FIX, values=[], factor=1)
        ran = not gpu.obstacle(inputs.view.value, archs) and _runs(prober)
        where = "runs on" if ran else "not run on a"
        return CanaryResult(summary=f"compiles and loads; {where} GPU")


def _runs(prober: Prober) -> bool:
    """Run the canary on the GPU, and return whether it gave the right result.

    A failure only warns: the driver is the likely cause, and the build may be for later use.
    """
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
