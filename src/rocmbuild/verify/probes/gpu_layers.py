"""Tests of vLLM's kernels for a model's plain layers."""

from itertools import product
from typing import Any

import torch
from gpu_inputs import HALVES, Cases, integers, random
from torch.nn import functional
from vllm import _custom_ops as ops
from vllm.config import VllmConfig, set_current_vllm_config


def silu_and_mul() -> Cases:
    for dtype in HALVES:
        x, on_cpu = random(dtype, 4, 128)
        out = x.new_zeros(4, 64)
        torch.ops._C.silu_and_mul(out, x)
        yield dtype, out, functional.silu(on_cpu[:, :64]) * on_cpu[:, 64:]


def rms_norm() -> Cases:
    def normalized(x: Any) -> Any:
        return functional.rms_norm(x, (64,), weight_cpu, 1e-6)

    for dtype in HALVES:
        (x, x_cpu), (weight, weight_cpu) = random(dtype, 4, 64), random(dtype, 64)
        out, (residual, residual_cpu) = torch.zeros_like(x), random(dtype, 4, 64)
        ops.rms_norm(out, x, weight, 1e-6)
        yield dtype, out, normalized(x_cpu)
        ops.fused_add_rms_norm(x, residual, weight, 1e-6)
        yield f"{dtype}, with a residual", x, normalized(x_cpu + residual_cpu)


def rotary_embedding() -> Cases:
    for dtype in HALVES:
        (query, on_cpu), positions = random(dtype, 4, 128), torch.tensor([7, 0, 3, 5])
        table, table_cpu = random(dtype, 8, 128, scale=0.5)
        ops.rotary_embedding(positions.cuda(), query, None, 128, table, True)
        (a, b), (cos, sin) = on_cpu.chunk(2, dim=1), table_cpu[positions].chunk(2, dim=1)
        yield dtype, query, torch.cat([a * cos - b * sin, b * cos + a * sin], dim=1)


def multimodal_rotary() -> Cases:
    """Qwen3.5's Triton kernel, which turns a quarter of a head by time, row and column in turn."""
    from vllm.model_executor.layers.rotary_embedding.mrope import MRotaryEmbedding

    with set_current_vllm_config(VllmConfig()):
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
    (out, logits), seen = random(torch.float32, 2, 64), torch.rand(2, 64) < 0.5
    unseen, penalties = torch.zeros_like(seen), torch.full((2,), 2.0)
    torch.ops._C.apply_repetition_penalties_(out, seen.cuda(), unseen.cuda(), penalties.cuda())
    penalized = torch.where(logits > 0, logits / 2, logits * 2)
    yield torch.float32, out, torch.where(seen, penalized, logits)


def moe_sum() -> Cases:
    for dtype in HALVES:
        x, on_cpu = random(dtype, 4, 2, 64)
        out = x.new_zeros(4, 64)
        ops.moe_sum(x, out)
        yield dtype, out, on_cpu.sum(dim=1)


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
    """The product that decoding uses, which has a kernel for each number of tokens up to 4."""
    units = torch.cuda.get_device_properties().multi_processor_count
    for dtype, tokens in product(HALVES, (1, 2, 3, 4)):
        weight, weight_cpu = random(dtype, 64, 1024, scale=1 / 32)
        x, x_cpu = random(dtype, tokens, 1024)
        yield f"{dtype}, {tokens} tokens", ops.wvSplitK(weight, x, units), x_cpu @ weight_cpu.T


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
