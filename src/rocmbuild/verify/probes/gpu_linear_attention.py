"""Tests of the gated delta rule, the linear attention of Qwen3.5 and MiniCPM-V."""

from typing import Any

import torch
from gpu_inputs import Cases, integers, random
from gpu_vllm import configured
from torch.nn import functional
from vllm.model_executor.layers.mamba.gdn import qwen_gdn_linear_attn as kernels

# The heads of Qwen3.5-4B and of the mixtures of experts.
_KEYS, _VALUES, _SIZE = 16, 32, 128
_WIDTH = (2 * _KEYS + _VALUES) * _SIZE
_MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "linear_key_head_dim": _SIZE,
    "linear_value_head_dim": _SIZE,
}


def linear_attention() -> Cases:
    """Two prompts, of which one has two chunks and an earlier state, and then a decoding step."""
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
