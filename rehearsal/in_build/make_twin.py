"""Make a recipe's twin."""

from pathlib import Path
from typing import Any

import twin_model

from rehearsal.in_build import four_bit, scripted_twins


def probe(
    twin: dict[str, Any],
    quantization: str | None,
    packing: dict[str, Any],
    folder: str,
    always_calls: bool,
) -> tuple[str, str]:
    """Return the checkpoint to serve, and the one with the same weights for transformers."""
    plain, packed = Path(folder, "plain"), Path(folder, "packed")
    twin_model.make(twin, plain)
    if twin["architecture"] == "GptOssForCausalLM":
        scripted_twins.gpt_oss(plain, always_calls)
    if twin["architecture"] == "Gemma4ForConditionalGeneration":
        scripted_twins.gemma(plain)
    if not quantization:
        return str(plain), str(plain)
    four_bit.quantize(plain, packed, four_bit.FORMATS[quantization](**packing))
    return str(packed), str(plain)
