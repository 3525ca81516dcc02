"""A pytest plug-in that picks a seeded sample of small cases from vLLM 0.22.0's kernel tests."""

import os
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

Parameters = dict[str, Any]
_EACH = 16
# The largest value of each parameter that still makes a small case.
_LARGEST = {
    "num_tokens": 83,
    "hidden_size": 1024,
    "d": 512,
    "seq_len": 11,
    "num_blocks": 2048,
    "k": 1024,
    "m": 1024,
}
# These tests take their sizes from constants, and not from parameters.
_CONSTANTS = {"test_attention": {"MAX_SEQ_LEN": 600, "NUM_BLOCKS": 64}}
# The cases that these tests would skip on gfx1151 don't use up the sample.
_APPLIES: dict[str, Callable[[Parameters], bool]] = {
    "test_paged_attention": lambda case: (
        (case["head_size"], case["block_size"], case["kv_cache_dtype"], case["use_alibi"])
        == (128, 16, "auto", False)
    ),
    "test_reshape_and_cache_flash": lambda case: case["kv_cache_dtype"] != "nvfp4",
    "test_triton_unified_attn": lambda case: case["q_dtype"] is None and case["soft_cap"] is None,
}


def pytest_configure() -> None:
    """Give the GGUF tests our stand-in samples. Their own are downloaded as they are imported."""
    import huggingface_hub

    huggingface_hub.snapshot_download = lambda *_, **__: os.environ["GGUF_SAMPLES"]  # type: ignore[assignment]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[Any]) -> None:
    by_test: dict[str, list[Any]] = {}
    for item in items:
        case = item.callspec.params
        sizes = [(case[name], most) for name, most in _LARGEST.items() if name in case]
        if all(size <= most for size, most in sizes) and _APPLIES.get(item.originalname, bool)(
            case
        ):
            by_test.setdefault(item.originalname, []).append(item)
    items[:] = [
        item
        for name, cases in by_test.items()
        for item in random.Random(name).sample(cases, min(_EACH, len(cases)))
    ]
    for item in items:
        vars(item.module).update(_CONSTANTS.get(Path(item.path).stem, {}))
        # vLLM runs its top-k tests on CUDA only, although ROCm builds have the same kernels.
        item.own_markers = [mark for mark in item.own_markers if "non-CUDA" not in str(mark.kwargs)]
        item.add_marker(pytest.mark.skip_global_cleanup)
