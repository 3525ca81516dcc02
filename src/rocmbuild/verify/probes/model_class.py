"""Import a model's class. vLLM's registry lists a class without ever importing it."""

import sys
from types import SimpleNamespace
from typing import Any


def probe(architecture: str, sizes: list[list[int]], arch: str) -> list[list[int]]:
    """Import the class. For MiniCPM-V 4.6, return a row for each image size.

    A row holds the width, the height, and the numbers of placeholders and of embeddings.
    """
    from vllm import ModelRegistry

    if "vllm.platforms" in sys.modules:
        _name_a_gpu_if_there_is_none(arch)
    model = ModelRegistry.models[architecture].load_model_cls()
    module = sys.modules[model.__module__]
    if architecture != "MiniCPMV4_6ForConditionalGeneration":
        return []
    return [[width, height, *_token_counts(module, width, height)] for width, height in sizes]


def _name_a_gpu_if_there_is_none(arch: str) -> None:
    """Make torch report `arch` as the GPU's architecture if there is no GPU.

    In vLLM 0.36.0, importing some models asks for the architecture, and needs nothing more.
    """
    import torch

    ask = torch.cuda.get_device_properties

    def properties(device: Any = None) -> Any:
        if device == "cuda" and not torch.cuda.is_available():
            return SimpleNamespace(gcnArchName=arch)
        return ask(device)

    torch.cuda.get_device_properties = properties


def _token_counts(module: Any, width: int, height: int) -> tuple[int, int]:
    from PIL import Image
    from transformers import MiniCPMV4_6ImageProcessor
    from vllm.multimodal.parse import ImageSize

    processor = MiniCPMV4_6ImageProcessor()
    # No checkpoint is needed: the count depends on the image processor alone.
    info = object.__new__(module.MiniCPMV4_6ProcessingInfo)
    info.get_image_processor = lambda **_: processor
    placeholders = info.get_num_image_tokens(ImageSize(width=width, height=height))
    slices = processor([Image.new("RGB", (width, height))], return_tensors="pt")["target_sizes"]
    # The vision tower merges 16 patches into one embedding.
    return placeholders, sum(int(rows) * int(columns) // 16 for rows, columns in slices)
