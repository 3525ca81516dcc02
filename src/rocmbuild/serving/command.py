"""Build a server's command line, both to run and to paste into a shell."""

import os
import shlex
from pathlib import Path

from msgspec import Struct

from rocmbuild import credentials, process
from rocmbuild.engine.workspace import kernels_of
from rocmbuild.errors import UsageError
from rocmbuild.serving import guard
from rocmbuild.serving.flags import Flag
from rocmbuild.serving.plan import Plan, Variable

HUB = ("HF_*", "HUGGING_FACE_HUB_TOKEN")
# The user's variables that a server sees.
PASSED = (
    *HUB,
    *("VLLM_*", "TORCH*", "PYTORCH_*ALLOC*", "PYTORCH_TUNABLEOP_*", "TRITON_*", "MIOPEN_*"),
    *("NCCL_*", "RCCL_*", "HIP_*", "AMD_*", "ROCBLAS_*", "OMP_*", "DO_NOT_TRACK"),
    *("GPU_*", "ROC_*", "ROCR_*", "DEBUG_CLR_*", "DEBUG_HIP_*", "ROCPROFILER_*", "ROCP_*"),
    *("HIPBLAS*", "TENSILE_*", "FLASH_ATTENTION_*", "AITER_*", "FLA_*", "TVM_FFI_*"),
    *("PYTORCH_NO_*", "PYTORCH_MIOPEN_*", "CUDA_LAUNCH_BLOCKING"),
    *("GLOO_*", "TIKTOKEN_*", "TOKENIZERS_*", "SAFETENSORS_*", "RUNAI_STREAMER_*"),
    *process.GPU,
)
NETWORK = ("*_PROXY", "*_proxy", "SSL_*", "*_CA_BUNDLE")


class Command(Struct, frozen=True):
    parts: tuple[Flag, ...]
    """The command's words, in groups that each have a reason."""
    variables: dict[str, Variable]
    """The variables that rocmbuild sets."""
    passed: dict[str, str]
    """The user's variables and secrets."""
    plumbing: dict[str, str]
    """The variables that the user's shell would supply."""
    kill: tuple[str, ...] = ()
    """A command that stops a server that would outlive its own command."""

    @property
    def argv(self) -> list[str]:
        return [word for part in self.parts for word in part.words]

    @property
    def env(self) -> dict[str, str]:
        return self.plumbing | self.passed | {n: v.value for n, v in self.variables.items()}

    @property
    def shown_env(self) -> dict[str, str]:
        shown = (name for name in self.env if name not in self.plumbing)
        return {n: credentials.STARS if credentials.is_secret(n) else self.env[n] for n in shown}

    @property
    def reasons(self) -> dict[str, str]:
        return {f"{name}={one.value}": one.why for name, one in self.variables.items()} | {
            " ".join(part.words): part.why for part in self.parts if part.why
        }

    def for_shell(self) -> str:
        """Return the command as shell text.

        A secret variable appears only by name, in a form that stops the command if it isn't set.
        The user has to type a flag's secret in place of its asterisks.
        """
        lines = [
            *(
                f'{name}="${{{name}:?}}"'
                for name, value in self.passed.items()
                if credentials.holds_secret(name, value) and name != credentials.SET_ASIDE
            ),
            *(f"{name}={shlex.quote(one.value)}" for name, one in self.variables.items()),
            *(shlex.join(part.words) for part in self.parts),
        ]
        return " \\\n  ".join(lines)


def require_vllm(venv: Path) -> Path:
    if not (venv / "bin/vllm").exists():
        raise UsageError(f"{venv} has no bin/vllm.", "Point --venv at an environment with vLLM.")
    return venv


def in_venv(plan: Plan, venv: Path | None, cache: Path) -> Command:
    """Return the command that serves `plan` from `venv`, or else with the vllm on PATH."""
    plan, program = guard.guarded(plan), str(venv / "bin/vllm") if venv else "vllm"
    passed = process.inherited(*PASSED) | plan.secrets
    variables, plumbing = dict(plan.env), process.inherited(*NETWORK) | {"PYTHONUNBUFFERED": "1"}
    # vLLM starts `python -m vllm...`, which would import a checkout in the current folder.
    plumbing["PYTHONSAFEPATH"] = "1"
    if venv:
        plumbing["PATH"] = os.pathsep.join([str(venv / "bin"), process.search_path()])
    if "TRITON_CACHE_DIR" not in passed | variables:
        folder = kernels_of(cache, venv)
        why = "this build's tuned kernels, which the first start takes minutes to make"
        variables["TRITON_CACHE_DIR"] = Variable(str(folder), why)
    start = Flag((program, "serve", plan.recipe.model), "")
    return Command((start, *plan.flags.values()), variables, passed, plumbing)
