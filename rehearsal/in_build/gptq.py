"""Turn a twin into a 4-bit checkpoint with the layout of Qwen's own GPTQ-Int4 checkpoints."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

_GROUP, _WEIGHTS = 128, "model.safetensors"
# Qwen quantizes only the feed-forward layers and the routed experts.
_QUANTIZED = re.compile(r".*language_model.*\.mlp\.(experts\.(\d+\.)?)?(gate|up|gate_up|down)_proj")
_LEFT_ALONE = ("attn", "shared_expert", "mtp", "visual")
_CONFIG = {
    "quant_method": "gptq",
    "bits": 4,
    "group_size": _GROUP,
    "sym": True,
    "desc_act": False,
    "dynamic": {f"-:.*{part}.*": {} for part in _LEFT_ALONE},
}


def quantize(source: Path, target: Path) -> None:
    """Write the 4-bit checkpoint to `target`, and round the weights in `source` to the same."""
    shutil.copytree(source, target)
    rounded, packed = load_file(source / _WEIGHTS), {}
    for name, weight in rounded.items():
        if not _QUANTIZED.fullmatch(layer := name.removesuffix(".weight")):
            packed[name] = weight
            continue
        rounded[name] = weight = weight.to(torch.float32, copy=True)
        for prefix, matrix in _matrices(layer, weight).items():
            packed |= {f"{prefix}.{key}": value for key, value in _round(matrix).items()}
    save_file(packed, target / _WEIGHTS, {"format": "pt"})
    (source / _WEIGHTS).unlink()  # The tensors that were loaded still map this file.
    save_file(rounded, source / _WEIGHTS, {"format": "pt"})
    config = target / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": _CONFIG}))


def _matrices(layer: str, weight: Any) -> dict[str, Any]:
    """Return views of each matrix in `weight`. transformers stacks experts, and GPTQ doesn't."""
    if weight.dim() == 2:
        return {layer: weight}
    experts, _, stacked = layer.rpartition(".")
    parts = stacked.removesuffix("_proj").split("_")
    return {
        f"{experts}.{number}.{part}_proj": matrix
        for number, expert in enumerate(weight)
        for part, matrix in zip(parts, expert.chunk(len(parts)), strict=True)
    }


def _round(matrix: Any) -> dict[str, Any]:
    """Round `matrix` in place to 16 levels for each group of inputs, and return GPTQ's tensors."""
    groups = matrix.unflatten(1, (-1, _GROUP))
    scales = (groups.abs().amax(-1, keepdim=True) / 7).bfloat16().float()
    levels = (groups / scales).round().clamp(-8, 7)
    groups.copy_(levels * scales)
    eights = (levels.long() + 8).view(len(matrix), -1, 8)
    return {
        "qweight": (eights << 4 * torch.arange(8)).sum(-1).int().T.contiguous(),
        "scales": scales[..., 0].T.half().contiguous(),
        # The zero is 8, and GPTQ's usual format stores one less.
        "qzeros": torch.full((groups.shape[1], len(matrix) // 8), 0x77777777, dtype=torch.int32),
        "g_idx": (torch.arange(matrix.shape[1]) // _GROUP).int(),
    }
