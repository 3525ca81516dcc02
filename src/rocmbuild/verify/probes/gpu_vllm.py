"""Set up as much of vLLM as one of its layers needs, for the tests of the `gpu` check."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import twin_engine


@contextlib.contextmanager
def configured(model: dict[str, Any] | None = None) -> Iterator[Any]:
    """Make vLLM's default settings current, for a bfloat16 model with this config.json if given."""
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs

    with tempfile.TemporaryDirectory() as folder:
        if model:
            Path(folder, "config.json").write_text(json.dumps(model))
            twin_engine.register(model["architectures"][0])
            sizes = {"max_model_len": 64, "max_num_batched_tokens": 64, "max_num_seqs": 8}
            arguments = EngineArgs(
                folder, dtype="bfloat16", skip_tokenizer_init=True, enforce_eager=True, **sizes
            )
        settings = arguments.create_engine_config() if model else VllmConfig()
        with set_current_vllm_config(settings), torch.no_grad():
            if not distributed.model_parallel_is_initialized():
                distributed.init_distributed_environment(1, 0, f"file://{folder}/ranks", 0, "gloo")
                distributed.initialize_model_parallel()
            yield settings


def loaded_model(settings: Any, tensors: dict[str, Any]) -> Any:
    """Return the model of `settings`, with those of a checkpoint's tensors that a test needs."""
    from vllm.model_executor.model_loader import utils
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm.v1.worker.workspace import init_workspace_manager

    device = torch.device("cuda", torch.cuda.current_device())
    init_workspace_manager(device)
    with set_default_torch_dtype(torch.bfloat16):
        with device:
            model = utils.initialize_model(settings)
        for parameter in model.parameters():
            parameter.zero_()
        model.load_weights(iter(tensors.items()))
        utils.process_weights_after_loading(model, settings.model_config, device)
    return model
