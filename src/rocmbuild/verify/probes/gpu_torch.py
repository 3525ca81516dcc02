"""Tests of torch's own kernels, of Triton, and of HIP graphs."""

import importlib

import torch
import triton
from gpu_inputs import HALVES, Cases, attend, random
from torch.nn import functional


def torch_matmul() -> Cases:
    for dtype in HALVES:
        (a, a_cpu), (b, b_cpu) = random(dtype, 16, 64), random(dtype, 64, 16, scale=1 / 8)
        yield dtype, a @ b, a_cpu @ b_cpu


def torch_convolution() -> Cases:
    """The convolutions that cut MiniCPM-V's images and Qwen3.5's videos into patches."""
    for convolve, patch in ((functional.conv2d, (14, 14)), (functional.conv3d, (2, 16, 16))):
        x, x_cpu = random(torch.bfloat16, 1, 3, *(2 * side for side in patch))
        weight, weight_cpu = random(torch.bfloat16, 32, 3, *patch, scale=1 / 32)
        yield patch, convolve(x, weight, stride=patch), convolve(x_cpu, weight_cpu, stride=patch)


def torch_sdpa() -> Cases:
    for head_size, causal in ((72, False), (128, True)):
        on_gpu, on_cpu = random(torch.bfloat16, 3, 40, 2, head_size)
        query, key, value = on_gpu.transpose(1, 2)[:, None]
        out = functional.scaled_dot_product_attention(query, key, value, is_causal=causal)
        yield f"head size {head_size}", out[0].transpose(0, 1), attend(*on_cpu, causal=causal)


def triton_kernel() -> Cases:
    values, on_cpu = random(torch.float16, 64)
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True  # The cache mustn't hide a broken compiler.
        importlib.import_module("triton_compile").double[(1,)](values, 64)
    yield torch.float16, values, on_cpu * 2


def graph() -> Cases:
    """vLLM captures its decoding steps as graphs, and replays them with new inputs."""
    (x, _), (later, later_cpu) = random(torch.bfloat16, 4, 64), random(torch.bfloat16, 4, 64)
    functional.silu(x).add(x)  # Loading a kernel is not allowed during a capture.
    captured = torch.cuda.CUDAGraph()
    with torch.cuda.graph(captured):
        out = functional.silu(x).add(x)
    x.copy_(later)
    captured.replay()
    yield "replayed", out, functional.silu(later_cpu) + later_cpu
