"""A vLLM platform plugin: the CPU back end, with torch in place of its compiled kernels.

The published wheel has all of that back end's Python but none of its C++, which takes a long
compile together with oneDNN. These stand-ins are slow, and cover plain causal attention only.
"""

from typing import Any

import torch
from vllm.platforms.cpu import CpuPlatform


class TorchPlatform(CpuPlatform):  # type: ignore[misc]
    @classmethod
    def import_kernels(cls) -> None:
        for kernel in (
            compute_slot_mapping_kernel_impl,
            cpu_attn_reshape_and_cache,
            cpu_attention_with_kv_cache,
        ):
            setattr(torch.ops._C, kernel.__name__, kernel)
        torch.ops._C.init_cpu_memory_env = torch.ops._C.get_scheduler_metadata = lambda *_: None

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        super().check_and_update_config(vllm_config)
        # Every other layer has a torch form in vLLM itself.
        vllm_config.compilation_config.custom_ops = ["none"]


def compute_slot_mapping_kernel_impl(
    starts: Any, positions: Any, tables: Any, slots: Any, block_size: int
) -> None:
    for request in range(len(starts) - 1):
        tokens = slice(starts[request], starts[request + 1])
        blocks = tables[request, positions[tokens] // block_size]
        slots[tokens] = blocks * block_size + positions[tokens] % block_size


def cpu_attn_reshape_and_cache(
    key: Any, value: Any, keys: Any, values: Any, slots: Any, *_: object
) -> None:
    """A cache's shape is blocks, heads, block size, head size."""
    blocks, places = slots // keys.shape[2], slots % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[: len(slots)], value[: len(slots)]


def cpu_attention_with_kv_cache(
    query: Any,
    keys: Any,
    values: Any,
    out: Any,
    starts: Any,
    lengths: Any,
    scale: float,
    *rest: Any,
) -> None:
    tables = rest[4]  # After causal, the ALiBi slopes, and the two ends of the sliding window.
    for request, length in enumerate(lengths.tolist()):
        tokens = slice(starts[request], starts[request + 1])
        blocks = tables[request, : -(-length // keys.shape[2])]
        key, value = (c[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for c in (keys, values))
        new = query[tokens].transpose(0, 1)
        seen = torch.ones(new.shape[1], length, dtype=torch.bool).tril(length - new.shape[1])
        out[tokens] = torch.nn.functional.scaled_dot_product_attention(
            new, key, value, attn_mask=seen, scale=scale, enable_gqa=True
        ).transpose(0, 1)
