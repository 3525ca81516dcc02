"""Tests of torch's own kernels, of Triton, and of HIP graphs."""

import importlib

import torch
import triton
from gpu_tests import HALVES, Cases, attend, configured, random
from torch.nn import functional


def torch_matmul() -> Cases:
    for dtype in HALVES:
        (a, a_cpu), (b, b_cpu) = random(dtype, 16, 64), random(dtype, 64, 16, scale=1 / 8)
        yield dtype, a @ b, a_cpu @ b_cpu


def torch_convolution() -> Cases:
    """vLLM's layers that cut images and videos into patches. They may use a matrix product."""
    from vllm.model_executor.layers.conv import Conv2dLayer, Conv3dLayer

    kinds = (
        (Conv2dLayer, functional.conv2d, (14, 14)),
        (Conv3dLayer, functional.conv3d, (2, 16, 16)),
    )
    for kind, convolve, patch in kinds:
        x, x_cpu = random(torch.bfloat16, 1, 3, *(2 * side for side in patch))
        weight, weight_cpu = random(torch.bfloat16, 32, 3, *patch, scale=1 / 32)
        with configured():
            layer = kind(3, 32, patch, stride=patch, bias=False)
            layer.weight.data = weight
            out = layer(x)
        yield patch, out, convolve(x_cpu, weight_cpu, stride=patch)


def torch_sdpa() -> Cases:
    """vLLM uses torch's attention only in vision and audio towers, so never with a causal mask."""
    for head_size in (64, 72):
        on_gpu, on_cpu = random(torch.bfloat16, 3, 40, 2, head_size)
        out = functional.scaled_dot_product_attention(*on_gpu.transpose(1, 2)[:, None])
        yield f"head size {head_size}", out[0].transpose(0, 1), attend(*on_cpu, causal=False)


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
