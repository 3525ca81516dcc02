"""Tests of vLLM's attention kernels, called as its back ends call them.

The linear attention is the gated delta rule of Qwen3.5 and MiniCPM-V.
"""

from itertools import accumulate, product
from typing import Any

import torch
from gpu_tests import HALVES, Cases, attend, configured, integers, random
from torch.nn import functional

# The linear attention's heads in Qwen3.5-4B and in the mixtures of experts.
_KEYS, _VALUES, _SIZE = 16, 32, 128
_WIDTH = (2 * _KEYS + _VALUES) * _SIZE
_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "linear_key_head_dim": _SIZE,
    "linear_value_head_dim": _SIZE,
}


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


def linear_attention() -> Cases:
    """Two prompts, of which one has two chunks and an earlier state, and then a decoding step."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as kernels

    starts, gates = [0, 67, 70], _Gates()
    x, x_cpu = random(torch.bfloat16, starts[-1] + 2, _WIDTH)
    (a, b), (a_cpu, b_cpu) = random(torch.bfloat16, 2, len(x), _VALUES)
    states = torch.randn(2, _VALUES, _SIZE, _SIZE) / 4
    states[1] = 0
    with configured(_MODEL):
        prefill = kernels.ChunkGatedDeltaRule()
    q, k, v, g, beta = (
        one[None]
        for one in kernels.fused_post_conv_prep(
            x[:-2], a[:-2], b[:-2], *gates.on_gpu, _KEYS, _SIZE, _SIZE
        )
    )
    out, left = prefill(
        *(q, k, v, g, beta, states.cuda(), True),
        cu_seqlens=integers(starts),
        use_qk_l2norm_in_kernel=False,
    )
    steps = zip(x_cpu, a_cpu, b_cpu, [0] * starts[1] + [1] * (starts[2] - starts[1]), strict=False)
    expected = torch.stack([gates.step(states[n], *inputs) for *inputs, n in steps])
    # The results are small, and their rounding adds up over a chunk.
    yield "prefill", out[0, :, :, ::5] * 4, expected[:, :, ::5] * 4
    yield "the state after prefill", left[..., ::17] / 2, states[..., ::17] / 2

    slots, pool = [3, 1], torch.full((4, *states.shape[1:]), torch.nan)
    pool[slots] = states
    pool, out = pool.cuda(), x.new_zeros(2, 1, _VALUES, _SIZE)
    kernels.fused_recurrent_gated_delta_rule_packed_decode(
        mixed_qkv=x[-2:],
        a=a[-2:],
        b=b[-2:],
        A_log=gates.on_gpu[0],
        dt_bias=gates.on_gpu[1],
        scale=_SIZE**-0.5,
        initial_state=pool,
        out=out,
        ssm_state_indices=integers(slots),
        use_qk_l2norm_in_kernel=True,
    )
    steps = zip(states, x_cpu[-2:], a_cpu[-2:], b_cpu[-2:], strict=True)
    yield "decoding", out * 16, torch.stack([gates.step(*inputs) for inputs in steps]) * 16
    yield "the state after decoding", pool.cpu()[slots][..., ::17], states[..., ::17]


def causal_convolution() -> Cases:
    """The convolution over the last four tokens, which comes before the delta rule."""
    from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as kernels

    x, x_cpu = random(torch.bfloat16, 24, _WIDTH)
    weight, weight_cpu = random(torch.bfloat16, _WIDTH, 4, scale=0.5)
    pool, pool_cpu = random(torch.bfloat16, 4, 3, _WIDTH)
    slots, states = integers([3, 1]), pool.transpose(1, 2)
    prefill = kernels.causal_conv1d_fn(
        *(x[:22].T, weight, None, states, integers([0, 20, 22])),
        cache_indices=slots,
        has_initial_state=torch.tensor([True, False]).cuda(),
        activation="silu",
    ).T
    decoding = kernels.causal_conv1d_update(
        x[22:], states, weight, None, "silu", conv_state_indices=slots
    )
    first, second = (
        functional.silu((torch.cat(rows).unfold(0, 4, 1) * weight_cpu).sum(-1))
        for rows in (
            (pool_cpu[3], x_cpu[:20], x_cpu[22:23]),
            (torch.zeros(3, _WIDTH), x_cpu[20:22], x_cpu[23:]),  # The slot's old state is no part.
        )
    )
    yield "prefill", prefill[:, ::3], torch.cat([first[:-1], second[:-1]])[:, ::3]
    yield "decoding", decoding, torch.stack([first[-1], second[-1]])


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


class _Gates:
    """A layer's rates of forgetting, and the delta rule for one token on the CPU."""

    def __init__(self) -> None:
        self._rate, self._bias = torch.rand(_VALUES) * 4 - 5, torch.randn(_VALUES)
        self.on_gpu = self._rate.cuda(), self._bias.cuda()

    def step(self, state: Any, x: Any, a: Any, b: Any) -> Any:
        """Update `state`, which is heads by values by keys, and return the token's output."""
        *keys, value = x.view(-1, _SIZE).split([_KEYS, _KEYS, _VALUES])
        query, key = (
            functional.normalize(one).repeat_interleave(_VALUES // _KEYS, 0)[:, None]
            for one in keys
        )
        state *= (-self._rate.exp() * functional.softplus(a + self._bias)).exp()[:, None, None]
        state += ((value - (state * key).sum(-1)) * b.sigmoid()[:, None])[..., None] * key
        return (state * query).sum(-1) * _SIZE**-0.5
