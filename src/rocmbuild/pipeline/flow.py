"""The stages, in the order in which they run."""

from typing import Any

from rocmbuild.engine.stage import Outcomes
from rocmbuild.pipeline.request import BuildStage, Request
from rocmbuild.pipeline.stages.amdsmi import Amdsmi
from rocmbuild.pipeline.stages.canary import Canary
from rocmbuild.pipeline.stages.flash_attn import FlashAttn
from rocmbuild.pipeline.stages.install import Install
from rocmbuild.pipeline.stages.resolve import Resolve
from rocmbuild.pipeline.stages.source import Source
from rocmbuild.pipeline.stages.torch import Torch
from rocmbuild.pipeline.stages.triton import Triton
from rocmbuild.pipeline.stages.venv import Venv
from rocmbuild.pipeline.stages.verify import Verify
from rocmbuild.pipeline.stages.vllm import Vllm
from rocmbuild.pipeline.stages.wheelhouse import Seal

STAGES = (
    *(Source, Resolve, Venv, Torch, Triton, Amdsmi),
    *(Canary, FlashAttn, Vllm, Install, Verify, Seal),
)
NAMES = tuple(stage.name for stage in STAGES)


def stages_of(request: Request, made: Outcomes) -> list[BuildStage[Any, Any]]:
    return [stage(request, made) for stage in STAGES]
