"""Tests of vLLM's kernels for a model's plain layers, and for choosing a token."""

import inspect
from functools import partial
from itertools import product
from typing import Any

import torch
from gpu_tests import HALVES, Cases, configured, integers, random
from torch.nn import functional
from vllm import _custom_ops as ops

_VOCABULARY = 248320  # Qwen3.5's.


def silu_and_mul() -> Cases:
    """The gates of the feed-forward layers and of the experts: SiLU, and Gemma's GELU.

    A row of an odd width takes a kernel of its own.
    """
    gates = {
        "silu_and_mul": functional.silu,
        "gelu_tanh_and_mul": partial(functional.gelu, approximate="tanh"),
    }
    for (name, gate), dtype, width in product(gates.items(), HALVES, (1077, 12288)):
        x, on_cpu = random(dtype, 2, 2 * width, scale=2)
        out = x.new_zeros(2, width)
        getattr(torch.ops._C, name)(out, x)
        yield f"{name}, {dtype}, {width} wide", out, gate(on_cpu[:, :width]) * on_cpu[:, width:]


def rms_norm() -> Cases:
    """The wide rows are summed across waves. One row is so small that epsilon counts."""
    for dtype, width in product(HALVES, (256, 2880, 5120)):
        rows = (torch.randn(2, 3, width) * torch.tensor([[1], [3], [0.01]])).to(dtype)
        (x, residual), (x_cpu, residual_cpu) = rows.cuda(), rows.float()
        (weight, weight_cpu), out = random(dtype, width), torch.zeros_like(x)
        normalized = partial(functional.rms_norm, normalized_shape=[width], weight=weight_cpu)
        ops.rms_norm(out, x, weight, 1e-4)
        yield f"{dtype}, {width} wide", out, normalized(x_cpu, eps=1e-4)
        ops.fused_add_rms_norm(x, residual, weight, 1e-4)
        total = x_cpu + residual_cpu
        expected = torch.stack([normalized(total, eps=1e-4), total])
        yield f"{dtype}, {width} wide, with a residual", torch.stack([x, residual]), expected


def rotary_embedding() -> Cases:
    """vLLM's layer with its table of angles, far into a long context, for a part of each head."""
    from vllm.model_executor.layers.rotary_embedding import get_rope

    positions = torch.tensor([32767, 0, 3, 4099])
    for dtype, size, turned, halves in zip(
        HALVES, (128, 256), (128, 64), (False, True), strict=True
    ):
        rope = {"rope_type": "default", "rope_theta": 1e6, "partial_rotary_factor": turned / size}
        with configured():
            layer = get_rope(size, 32768, is_neox_style=halves, rope_parameters=rope, dtype=dtype)
        (query, query_cpu), (key, key_cpu) = (random(dtype, 4, heads, size) for heads in (24, 4))
        got = layer.forward_cuda(positions.cuda(), query.flatten(1), key.flatten(1))
        angles = positions[:, None, None] * 1e6 ** (-torch.arange(0, turned, 2).double() / turned)
        first, second = (
            torch.arange(turned).view(2, -1) if halves else torch.arange(turned).view(-1, 2).T
        )
        for name, out, x in zip(("queries", "keys"), got, (query_cpu, key_cpu), strict=True):
            a, b, cos, sin = (
                x[..., first],
                x[..., second],
                angles.cos().float(),
                angles.sin().float(),
            )
            x[..., first], x[..., second] = a * cos - b * sin, b * cos + a * sin
            yield f"{dtype}, {name}", out / 2, x / 2


def multimodal_rotary() -> Cases:
    """Qwen3.5's Triton kernel, which turns a quarter of a head by time, row and column in turn."""
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    with configured():
        layer = MRotaryEmbedding(256, 64, 16, 100, True, torch.bfloat16, [11, 11, 10], True)
    for tokens in (3, 1):  # With one token, stock vLLM 0.22 reads past the end of its cosines.
        (query, query_cpu), (key, key_cpu) = (
            random(torch.bfloat16, tokens, heads * 256) for heads in (4, 1)
        )
        positions = torch.randint(16, (3, tokens))
        expected = layer.forward_native(positions, query_cpu, key_cpu)
        got = layer.forward_cuda(positions.cuda(), query, key)
        yield from zip((f"{tokens} queries", f"{tokens} keys"), got, expected, strict=True)


def repetition_penalties() -> Cases:
    (out, logits), seen = random(torch.float32, 2, 32003), torch.rand(2, 2, 32003) < 0.3
    penalties = torch.tensor([2, 1.3])
    torch.ops._C.apply_repetition_penalties_(out, *seen.cuda(), penalties.cuda())
    penalized = logits * penalties[:, None] ** -logits.sign()
    yield torch.float32, out, torch.where(seen.any(0), penalized, logits)


def moe_sum() -> Cases:
    for dtype, chosen in product(HALVES, (2, 4, 8)):
        x, on_cpu = random(dtype, 2, chosen, 2048, scale=0.5)
        out = x.new_zeros(2, 2048)
        ops.moe_sum(x, out)
        yield f"{dtype}, {chosen} experts", out, on_cpu.sum(dim=1)


def moe_top_k() -> Cases:
    """Each way in which vLLM scores experts, for as many experts as the recipes' models have."""
    scorings = {
        "topk_softmax": lambda logits: logits.softmax(-1),
        "topk_sigmoid": torch.sigmoid,
        "topk_hash_softplus_sqrt": lambda logits: functional.softplus(logits).sqrt(),
    }
    present = [name for name in scorings if hasattr(ops, name)]  # An older vLLM has fewer.
    for name, experts in product(present, (128, 256)):
        # Distinct in bfloat16, so that no two experts tie.
        logits = (torch.rand(5, experts).argsort() - experts / 2) / 32
        weights, (chosen, places) = torch.zeros(5, 8).cuda(), integers(torch.zeros(2, 5, 8))
        try:
            getattr(ops, name)(weights, chosen, places, logits.bfloat16().cuda())
        except RuntimeError as error:
            # --only-for can leave out this scoring and keep the others, which are then tested.
            if "softplus" in name and "--only-for" in str(error):
                continue
            raise
        best = scorings[name](logits).topk(8)
        yield f"{name}, weights of {experts}", weights * 10, best.values * 10
        # Each expert's number as two digits, so that being off by one is beyond the tolerance.
        got, expected = (torch.stack([n // 16, n % 16]) for n in (chosen.cpu(), best.indices))
        yield f"{name}, choice of {experts}", got, expected


def skinny_gemm() -> Cases:
    """Decoding's product. vLLM picks a kernel by the number of tokens and the rows' length."""
    from vllm.model_executor.layers.utils import rocm_unquantized_gemm_impl

    cases = [
        *product([torch.bfloat16], range(1, 6), (2880, 12288)),
        *product(HALVES, (1, 4), [1024]),
    ]
    for dtype, tokens, inputs in cases:
        weight, weight_cpu = random(dtype, 72, inputs, scale=inputs**-0.5)
        (x, x_cpu), (bias, bias_cpu) = random(dtype, tokens, inputs), random(dtype, 72)
        out = rocm_unquantized_gemm_impl(x, weight, bias if tokens % 2 == 0 else None)
        expected = x_cpu @ weight_cpu.T + bias_cpu * (tokens % 2 == 0)
        yield f"{dtype}, {tokens} tokens of {inputs}", out, expected


def long_row_gemm() -> Cases:
    """One token through a layer with few outputs, such as a router, as vLLM picks the kernel."""
    from vllm.model_executor.layers.utils import rocm_unquantized_gemm_impl

    for outputs, inputs in ((8, 4096), (8, 6144), (1, 512)):
        weight, weight_cpu = random(torch.bfloat16, outputs, inputs, scale=1 / 64)
        x, x_cpu = random(torch.bfloat16, 1, inputs)
        yield f"{inputs} inputs", rocm_unquantized_gemm_impl(x, weight), x_cpu @ weight_cpu.T


def selective_scan() -> Cases:
    """Mamba's scan over two sequences, with a gate, as vLLM's one caller runs it."""
    from vllm.model_executor.layers.mamba.ops import mamba_ssm

    for dtype in HALVES if hasattr(ops, "selective_scan_fwd") else ():  # 0.35 dropped the kernel.
        inputs, (x, delta, gate) = random(dtype, 3, 4, 48, scale=0.5)
        weights, (b, c) = random(dtype, 2, 1, 16, 48, scale=0.5)
        decay, starts = -torch.rand(4, 16), [0, 37, 48]
        out = mamba_ssm.selective_scan_fn(
            *(inputs[0], inputs.new_zeros(3, 4, 16), inputs[1], decay.cuda(), *weights),
            z=inputs[2],
            delta_softplus=True,
            query_start_loc=integers(starts),
            cache_indices=integers([1, 2]),
            has_initial_state=torch.zeros(2, dtype=torch.bool).cuda(),
        )
        state, expected = torch.zeros(4, 16), []
        for token, step in enumerate(functional.softplus(delta).T[:, :, None]):
            kept = 0 if token in starts else torch.exp(step * decay)
            state = state * kept + step * x[:, token, None] * b[0, :, token]
            expected.append(state @ c[0, :, token])
        yield dtype, out, torch.stack(expected, dim=1) * functional.silu(gate)


def top_k_top_p() -> Cases:
    """vLLM 0.22 has a kernel of its own from eight requests on."""
    from vllm.v1.sample.ops import topk_topp_sampler

    logits = torch.randn(8, _VOCABULARY)
    # Forty tokens stand out, at any place, and each is clearly less likely than the one before.
    best = torch.stack([torch.randperm(_VOCABULARY)[:40] for _ in logits])
    logits.scatter_(1, best, (30 - torch.arange(40) / 4).expand(8, -1))
    k = torch.tensor([1, 5, 20, 33, 20, 20, _VOCABULARY, _VOCABULARY])
    p = torch.tensor([1, 1, 1, 1, 0.8, 0.5, 0.9, 0.1])
    kept = (
        topk_topp_sampler.apply_top_k_top_p(logits.cuda(), integers(k), p.cuda()).cpu().isfinite()
    )
    chances = logits.gather(1, best).masked_fill(torch.arange(40) >= k[:, None], -torch.inf)
    chances = chances.double().softmax(-1)
    expected = (chances.cumsum(-1) - chances < p[:, None]) & (chances > 0)
    yield "the tokens that are kept", kept.gather(1, best), expected
    yield "the number of other tokens", kept.sum(-1) - expected.sum(-1), torch.zeros(8)


def log_probabilities() -> Cases:
    from vllm.v1.worker.gpu.sample.logprob import compute_token_logprobs

    logits, tokens = torch.randn(2, _VOCABULARY) * 2, torch.randint(_VOCABULARY, (2, 6))
    logits[0, -1] = 13  # A third of the probability lies in the last, partial block.
    got = compute_token_logprobs(logits.cuda(), tokens.cuda())
    yield (
        "less the logits",
        got.cpu() - logits.gather(1, tokens) + logits.logsumexp(-1, True),
        0 * tokens,
    )


def random_choice() -> Cases:
    """The choice of the likeliest token, and of each token with its own probability."""
    from vllm.v1.sample.ops import topk_topp_sampler

    logits, best = torch.randn(3, _VOCABULARY), torch.tensor([5, 131077, _VOCABULARY - 1])
    logits[range(3), best] = 9
    yield "at temperature 0", _choose(logits, 0) - best, torch.zeros(3)

    draws, chances = 2048, torch.tensor([0.5, 0.3, 0.15, 0.05])
    logits = torch.full((draws, 64), -torch.inf)
    logits[:, :4] = chances.log() / 2
    drawn = {"newer": _choose(logits, 0.5)}
    if hasattr(topk_topp_sampler, "random_sample"):  # From vLLM 0.34 there is only one runner.
        drawn["older"] = topk_topp_sampler.random_sample((logits * 2).softmax(-1).cuda(), {}).cpu()
    for runner, tokens in drawn.items():
        shares = tokens.bincount(minlength=64)[:4] / draws
        # Scaled so that the tolerance is five standard deviations of the largest share.
        yield f"shares in the {runner} model runner", (shares - chances) * 0.36, torch.zeros(4)


def _choose(logits: Any, temperature: float) -> Any:
    """Return a token for each row, as the steps of one request."""
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample

    drafts = "is_drafting" in inspect.signature(gumbel_sample).parameters  # From vLLM 0.29.
    return gumbel_sample(
        logits.cuda(),
        integers([0] * len(logits)),
        torch.tensor([temperature], dtype=torch.float32).cuda(),
        torch.tensor([7]).cuda(),
        torch.arange(len(logits)).cuda(),
        apply_temperature=True,
        **{"is_drafting": False} if drafts else {},
    ).cpu()
