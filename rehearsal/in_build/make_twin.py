"""Make a recipe's twin."""

from pathlib import Path
from typing import Any

import twin_model

from rehearsal.in_build import gptq


def probe(twin: dict[str, Any], quantization: str | None, folder: str) -> tuple[str, str]:
    """Return the checkpoint to serve, and the one with the same weights for transformers."""
    plain, packed = Path(folder, "plain"), Path(folder, "packed")
    twin_model.make(twin, plain)
    if not quantization:
        return str(plain), str(plain)
    {"gptq": gptq.quantize}[quantization](plain, packed)
    return str(packed), str(plain)
