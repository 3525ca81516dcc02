"""Tests of vLLM's attention kernels, called as its ROCm back end calls them."""

from itertools import accumulate, product
from typing import Any

import torch
from gpu_inputs import HALVES, Cases, attend, integers, random


def paged_attention() -> Cases:
    """The HIP kernel, which vLLM picks for heads of 128 in blocks of 16."""
    for dtype, heads in product(HALVES, (4, 16)):
        yield f"{dtype}, {heads} heads", *_paged(dtype, heads, 128, 16, [300, 37], [1, 1])


def hybrid_attention() -> Cases:
    """The Triton kernels, with Qwen3.5's heads of 256 in blocks of 528."""
    yield "prefill", *_paged(torch.bfloat16, 4, 256, 528, [540, 20], [17, 20])
    yield "decoding", *_paged(torch.bfloat16, 4, 256, 528, [520, 37], [1, 1])


def vision_attention() -> Cases:
    """The Triton kernel of the vision towers, whose heads of 72 are no power of two."""
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    (query, key, value), on_cpu = random(torch.bfloat16, 3, 150, 1, 72)
    out = torch.zeros_like(query)
    context_attention_fwd(query, key, value, out, integers([0]), integers([150]), 150, False)
    yield torch.bfloat16, out, attend(*on_cpu, causal=False)


def _paged(
    dtype: Any, heads: int, size: int, block: int, lengths: list[int], new: list[int]
) -> tuple[Any, Any]:
    """Return the GPU's and the CPU's attention for the `new` last tokens of each sequence.

    Blocks that no sequence owns hold NaN, as they may in a hybrid model, whose other layers keep
    their state in the same memory.
    """
    from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode

    width = max(lengths) // block + 2
    table = torch.randperm(len(lengths) * width).view(-1, width)
    cache = torch.full((2, table.numel(), block, 1, size), torch.nan, dtype=dtype)
    queries, latest, expected = [], [], []
    for blocks, length, count in zip(table, lengths, new, strict=True):
        owned = blocks[: -(-length // block)]
        cache[:, owned] = torch.randn(2, len(owned), block, 1, size).to(dtype)
        keys_values = cache[:, owned].flatten(1, 2)[:, :length]
        queries.append((3 * torch.randn(count, heads, size)).to(dtype))
        latest.append(keys_values[:, -count:])
        expected.append(attend(queries[-1].float(), *keys_values.float(), causal=True))

    query, (key, value) = torch.cat(queries).cuda(), torch.cat(latest, dim=1).cuda()
    key_cache = cache[0].unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous().cuda()
    value_cache = cache[1].permute(0, 2, 3, 1).contiguous().cuda()
    out, one = torch.zeros_like(query), torch.ones(1).cuda()
    chunked_prefill_paged_decode(
        *(query, key, value, out, "auto", key_cache, value_cache, integers(table)),
        *(integers([0, *accumulate(new)]), integers(lengths), max(lengths), max(new), one, one),
    )
    return out, torch.cat(expected)
