"""Tests of the GGUF kernels, against the gguf package's own reading of the same blocks.

Later releases of vLLM leave GGUF to a plug-in. There these tests have no cases.
"""

from itertools import product
from typing import Any

import torch
from gpu_inputs import HALVES, Cases
from vllm import _custom_ops as ops

_COLUMNS = 512


def gguf_dequantize() -> Cases:
    for name in _present("Q4_0", "Q8_0", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "IQ3_S"):
        blocks, kind, weight = random_blocks(name, 2, _COLUMNS)
        # Scaled up, so that the tolerance for small numbers can't hide a wrong level.
        out = ops.ggml_dequantize(blocks.cuda(), kind, *weight.shape, torch.float16)
        yield name, out.cpu().float() * 32, weight * 32


def gguf_gemv() -> Cases:
    for name, dtype in product(_present("Q8_0", "Q4_K", "Q6_K"), HALVES):
        (blocks, kind, weight), x = random_blocks(name, 16, _COLUMNS), _exact_input(1)
        out = ops.ggml_mul_mat_vec_a8(blocks.cuda(), x.to(dtype).cuda(), kind, len(weight))
        yield f"{name}, {dtype}", out, x @ weight.T


def gguf_gemm() -> Cases:
    """Each number format has a kernel for whole tiles of 128 rows, and one for a partial tile."""
    formats = (*HALVES, torch.float32)
    for name, dtype, rows in product(_present("Q8_0", "Q4_K"), formats, (128, 72)):
        (blocks, kind, weight), x = random_blocks(name, rows, _COLUMNS), _exact_input(9)
        out = ops.ggml_mul_mat_a8(blocks.cuda(), x.to(dtype).cuda(), kind, rows)
        yield f"{name}, {dtype}, {rows} rows", out, x @ weight.T


def gguf_partial_tile() -> Cases:
    """Rows that end inside a tile, as SmolLM2's 576 columns do. NaN follows the weights."""
    for name, columns in zip(_present("Q8_0", "Q4_0", "Q3_K"), (576, 576, 256), strict=False):
        (blocks, kind, weight), x = random_blocks(name, 128, columns), _exact_input(9, columns)
        memory = torch.cat([blocks, torch.full_like(blocks, 255)]).cuda()
        yield name, ops.ggml_mul_mat_a8(memory[:128], x.half().cuda(), kind, 128), x @ weight.T


def _present(*names: str) -> tuple[str, ...]:
    return names if hasattr(ops, "ggml_dequantize") else ()


def random_blocks(name: str, rows: int, columns: int) -> tuple[Any, int, Any]:
    """Return random blocks of the type `name`, that type, and the weights that they hold."""
    import gguf
    import numpy

    kind = gguf.GGMLQuantizationType[name]
    per_block, size = gguf.GGML_QUANT_SIZES[kind]
    pool = torch.randint(256, (4096, size), dtype=torch.uint8)
    with numpy.errstate(all="ignore"):  # Random bytes give many blocks a scale that is absurd.
        values = torch.from_numpy(gguf.dequantize(pool.numpy(), kind))
    largest = values.abs().amax(dim=1)
    usable = ((largest > 0.25) & (largest < 1)).nonzero()[:, 0]
    picked = usable[torch.randint(len(usable), (rows * columns // per_block,))]
    return pool[picked].view(rows, -1), kind, values[picked].view(rows, -1)


def _exact_input(tokens: int, columns: int = _COLUMNS) -> Any:
    """Return activations that the kernels' rounding to 8 bits leaves as they are."""
    levels = torch.randint(-127, 128, (tokens, columns))
    levels[:, ::32] = 127
    return levels / 512
