"""The stages, in the order in which they run."""

from typing import Any

from rocmbuild.engine.stage import Outcomes
from rocmbuild.stages.amdsmi import Amdsmi
from rocmbuild.stages.canary import Canary
from rocmbuild.stages.context import BuildStage, Request
from rocmbuild.stages.flash_attn import FlashAttn
from rocmbuild.stages.install import Install
from rocmbuild.stages.resolve import Resolve
from rocmbuild.stages.source import Source
from rocmbuild.stages.torch import Torch
from rocmbuild.stages.triton import Triton
from rocmbuild.stages.venv import Venv
from rocmbuild.stages.verify import Verify
from rocmbuild.stages.vllm import Vllm
from rocmbuild.stages.wheelhouse import Seal

STAGES = (
    *(Source, Resolve, Venv, Torch, Triton, Amdsmi),
    *(Canary, FlashAttn, Vllm, Install, Verify, Seal),
)
NAMES = tuple(stage.name for stage in STAGES)


def stages_of(request: Request, made: Outcomes) -> list[BuildStage[Any, Any]]:
    return [stage(request, made) for stage in STAGES]
