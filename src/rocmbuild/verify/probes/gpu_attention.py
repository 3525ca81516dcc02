"""Tests of vLLM's attention kernels, called as its back ends call them."""

from itertools import accumulate, product
from typing import Any

import torch
from gpu_inputs import HALVES, Cases, attend, integers, random


def triton_attention() -> Cases:
    """TRITON_ATTN, which serve uses, with the heads and cache blocks of the recipes' models."""
    models: dict[str, dict[str, Any]] = {
        "Qwen3.5": {"heads": (256, 24, 4), "block": 784},
        "Gemma 4": {"heads": (256, 16, 8), "block": 16, "window": 1024},
        "Gemma 4's full attention": {"heads": (512, 16, 2), "block": 32},
        "gpt-oss": {"heads": (64, 64, 8), "block": 16, "window": 128, "has_sinks": True},
    }
    for name, model in models.items():
        long = max(model["block"], model.get("window", 0), 128) + 3
        for step, new in (("prefill", [5, 1, 9]), ("decoding", [1, 1, 1])):
            batch = _Batch(torch.bfloat16, [long, 37, 9], new, **model)
            yield f"{name}, {step}", _through_triton(batch), batch.expected


def paged_attention() -> Cases:
    """ROCM_ATTN's HIP kernel, which vLLM picks for heads of 128 in blocks of 16."""
    for dtype, heads in product(HALVES, (8, 32)):
        batch = _Batch(dtype, [300, 37], [1, 1], (128, heads, 2), 16)
        yield f"{dtype}, {heads} heads", _through_rocm(batch), batch.expected


def hybrid_attention() -> Cases:
    """ROCM_ATTN's Triton kernels, with Qwen3.5's heads of 256 in blocks of 528."""
    for step, lengths, new in (("prefill", [540, 20], [17, 20]), ("decoding", [520, 37], [1, 1])):
        batch = _Batch(torch.bfloat16, lengths, new, (256, 4, 2), 528)
        yield step, _through_rocm(batch), batch.expected


def vision_attention() -> Cases:
    """The Triton kernel of the vision towers, for two pictures. Heads of 72 are no power of two."""
    from vllm.v1.attention.ops.triton_prefill_attention import context_attention_fwd

    (query, key, value), on_cpu = random(torch.bfloat16, 3, 190, 3, 72, scale=1.5)
    out, lengths = torch.zeros_like(query), [150, 40]
    context_attention_fwd(query, key, value, out, integers([0, 150]), integers(lengths), 150, False)
    expected = [attend(*picture, causal=False) for picture in on_cpu.split(lengths, dim=1)]
    yield torch.bfloat16, out, torch.cat(expected)


class _Batch:
    """A step with the `new` last tokens of each sequence, and the CPU's attention for them.

    Blocks that no sequence owns hold NaN, as they may in a hybrid model, whose other layers keep
    their state in the same memory.
    """

    def __init__(
        self,
        dtype: Any,
        lengths: list[int],
        new: list[int],
        heads: tuple[int, int, int],
        block: int,
        window: int = 0,
        has_sinks: bool = False,
    ) -> None:
        size, query_heads, kv_heads = heads
        self.lengths, self.new, self.window = lengths, new, window
        self.sinks = (torch.randn(query_heads) + 6).to(dtype) if has_sinks else None
        self.table = torch.randperm(len(lengths) * (max(lengths) // block + 2)).view(len(new), -1)
        shape = (block, kv_heads, size)
        self.cache = torch.full((2, self.table.numel(), *shape), torch.nan, dtype=dtype)
        queries, latest, slots, expected = [], [], [], []
        for blocks, length, count in zip(self.table, lengths, new, strict=True):
            owned = blocks[: -(-length // block)]
            self.cache[:, owned] = torch.randn(2, len(owned), *shape).to(dtype)
            pairs = self.cache[:, owned].flatten(1, 2)[:, :length]
            queries.append((3 * torch.randn(count, query_heads, size)).to(dtype))
            latest.append(pairs[:, -count:])
            slots.append((owned[:, None] * block + torch.arange(block)).flatten()[:length][-count:])
            given = queries[-1].float(), *pairs.float()
            expected.append(attend(*given, causal=True, window=window, sinks=self.sinks))
        self.query, self.latest = torch.cat(queries).cuda(), torch.cat(latest, dim=1).cuda()
        self.slots, self.expected = torch.cat(slots), torch.cat(expected)
        self.starts = integers([0, *accumulate(new)])


def _through_triton(batch: _Batch) -> Any:
    """Write the step's keys and values to the cache, and attend."""
    from vllm.v1.attention.backends import triton_attn as backend

    batch.cache.flatten(1, 2)[:, batch.slots] = 0
    keys, values = batch.cache.transpose(0, 1).contiguous().cuda().unbind(1)
    out, one = torch.zeros_like(batch.query), torch.ones(()).cuda()
    backend.triton_reshape_and_cache_flash(
        *batch.latest, keys, values, batch.slots.cuda(), "auto", one, one
    )
    # With these buffers, decoding splits each sequence into segments.
    tokens, heads, size = out.shape
    segments = backend.NUM_PAR_SOFTMAX_SEGMENTS
    maxima, sums = torch.empty(2, tokens, heads, segments, device="cuda")
    backend.unified_attention(
        *(batch.query, keys, values, out),
        cu_seqlens_q=batch.starts,
        max_seqlen_q=max(batch.new),
        seqused_k=integers(batch.lengths),
        max_seqlen_k=max(batch.lengths),
        softmax_scale=size**-0.5,
        causal=True,
        window_size=(batch.window - 1, 0 if batch.window else -1),
        block_table=integers(batch.table),
        softcap=0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
        seq_threshold_3D=len(batch.new),
        num_par_softmax_segments=segments,
        softmax_segm_output=torch.empty(tokens, heads, segments, size, device="cuda"),
        softmax_segm_max=maxima,
        softmax_segm_expsum=sums,
        sinks=None if batch.sinks is None else batch.sinks.cuda(),
    )
    return out


def _through_rocm(batch: _Batch) -> Any:
    from vllm.v1.attention.ops.chunked_prefill_paged_decode import chunked_prefill_paged_decode

    keys = batch.cache[0].unflatten(-1, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous().cuda()
    values = batch.cache[1].permute(0, 2, 3, 1).contiguous().cuda()
    out, one = torch.zeros_like(batch.query), torch.ones(1).cuda()
    chunked_prefill_paged_decode(
        *(batch.query, *batch.latest, out, "auto", keys, values, integers(batch.table)),
        *(batch.starts, integers(batch.lengths), max(batch.lengths), max(batch.new), one, one),
    )
    return out
