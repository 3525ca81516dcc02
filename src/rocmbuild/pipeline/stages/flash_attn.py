"""`flash-attn`: FlashAttention's Triton back end for ROCm, as a wheel that enables itself."""

from msgspec import Struct

from rocmbuild.compile import backend
from rocmbuild.compile.toolchain import Toolchain
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.errors import CheckError
from rocmbuild.packages.uv import Python
from rocmbuild.pipeline.outcomes import FlashAttnWheel, Resolved
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.sources import trees
from rocmbuild.stacks.catalogue import Sdist
from rocmbuild.verify.prober import ProbeFailed
from rocmbuild.wheels import write

_VARIABLE = "FLASH_ATTENTION_TRITON_AMD_ENABLE"
# vLLM imports flash_attn once it is installed, and that fails without the variable. A .pth file
# sets it however Python is started.
_SWITCH = f"import os; os.environ.setdefault({_VARIABLE!r}, 'TRUE')\n"


class _Seen(Struct):
    backend: bool
    variable: str | None


class _Inputs(Inputs, frozen=True):
    sdist: Sdist
    switch: str
    toolchain: Keyed[Toolchain]
    """The wheel is pure Python, so of the toolchain only the build packages count."""
    python: Keyed[Python]


class FlashAttn(BuildStage[_Inputs, FlashAttnWheel]):
    name = "flash-attn"
    needs = ("resolve", "venv", "torch")
    outcome = FlashAttnWheel

    def off(self) -> str | None:
        return None if self.settings.flash_attn else "only with --flash-attn"

    def inputs(self) -> _Inputs:
        toolchain, python = self.toolchain(), self.made[Resolved].python
        return _Inputs(
            sdist=self.request.catalogue.pins.flash_attn,
            switch=_SWITCH,
            toolchain=Keyed(toolchain, toolchain.build_packages),
            python=Keyed(python, python.version),
        )

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> FlashAttnWheel:
        pin, toolchain, python = inputs.sdist, inputs.toolchain.value, inputs.python.value
        sdist = job.fetcher.published(python, "flash-attn", pin.version, pin.sdist_sha256, "sdist")
        trees.unpack(sdist, job.scratch / "source")
        env = toolchain.environment(job) | {
            _VARIABLE: "TRUE",
            "FLASH_ATTENTION_FORCE_BUILD": "TRUE",  # Otherwise it downloads a CUDA wheel.
            "BUILD_TARGET": "rocm",
        }
        built = backend.build_wheel(
            job, "FlashAttention", toolchain.venv, job.scratch / "source", env
        )
        site = write.unpack(built, job.scratch / "site")
        (site / "rocmbuild_flash_attn.pth").write_text(inputs.switch)
        wheel = write.repack(site, job.scratch, "flash-attn", f"{pin.version}+rocm.b{job.digest}")
        prober = backend.with_wheel(job, toolchain.venv, wheel)
        try:
            seen: object = prober.ask("flash_attn_backend", _Seen)
        except ProbeFailed as failure:
            seen = failure
        if seen != _Seen(backend=True, variable="TRUE"):
            raise CheckError(
                f"vLLM wouldn't find FlashAttention's ROCm back end: {seen}.",
                "Leave out --flash-attn; vLLM runs without it.",
            )
        return FlashAttnWheel(
            summary=f"{pin.version}, Triton back end",
            wheels=(backend.keep(job, wheel),),
            files=(job.out / wheel.name,),
        )
