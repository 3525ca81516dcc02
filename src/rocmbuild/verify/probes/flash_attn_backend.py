"""Report the conditions that vLLM checks before it uses FlashAttention on these GPUs."""

import os
from importlib.machinery import PathFinder


def probe() -> dict[str, object]:
    # Importing it asks Triton for the GPU, so it is only looked up.
    package = PathFinder.find_spec("flash_attn")
    places = package.submodule_search_locations if package else None
    return {
        "backend": bool(places and PathFinder.find_spec("flash_attn_triton_amd", places)),
        "variable": os.environ.get("FLASH_ATTENTION_TRITON_AMD_ENABLE"),
    }
