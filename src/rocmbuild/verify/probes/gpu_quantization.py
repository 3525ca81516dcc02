"""Tests of 4-bit and GGUF matrix products, from a checkpoint's tensors to the result.

The GGUF kernels are compared with the gguf package's own reading of the same blocks. Later releases
of vLLM leave GGUF to a plug-in, and there those tests have no cases.
"""

from collections.abc import Iterable
from itertools import product
from typing import Any

import four_bit
import torch
from gpu_tests import HALVES, Cases, configured, integers, random
from torch.nn import functional
from vllm import _custom_ops as ops

# A real layer has more outputs, which only repeat the same tiles.
_INPUTS, _OUTPUTS, _GROUP = 4096, 192, 128
_GROUPS = _INPUTS // _GROUP
_TOKENS = (1, 3, 24)  # Newer releases have kernels for decoding, and others for prefill.
_COLUMNS = 512  # Of a GGUF weight.


def gptq_gemm() -> Cases:
    levels, scales = torch.randint(16, (_INPUTS, _OUTPUTS)), _scales(_GROUPS, _OUTPUTS)
    tensors = {
        "qweight": _pack(levels.T).T,
        "scales": scales,
        # The zero is 8, and GPTQ's usual format stores one less.
        "qzeros": _pack(torch.full((_GROUPS, _OUTPUTS), 7)),
        "g_idx": torch.arange(_INPUTS) // _GROUP,
    }
    config: dict[str, Any] = {"bits": 4, "group_size": _GROUP, "sym": True, "desc_act": False}
    config["modules_in_block_to_quantize"] = ["layer"]
    yield from _linear("gptq", config, tensors, (levels - 8) * scales.repeat_interleave(_GROUP, 0))


def awq_gemm() -> Cases:
    levels, scales = torch.randint(16, (_INPUTS, _OUTPUTS)), _scales(_GROUPS, _OUTPUTS)
    zeros, order = torch.randint(6, 10, (_GROUPS, _OUTPUTS)), (0, 2, 4, 6, 1, 3, 5, 7)
    tensors = {"qweight": _pack(levels, order), "scales": scales, "qzeros": _pack(zeros, order)}
    weight = (levels - zeros.repeat_interleave(_GROUP, 0)) * scales.repeat_interleave(_GROUP, 0)
    config = {"bits": 4, "group_size": _GROUP, "zero_point": True}
    yield from _linear("awq_marlin", config, tensors, weight)


def compressed_tensors_gemm() -> Cases:
    """The recipes' checkpoints have groups of 32 or 128 weights, with or without zero points."""
    for group, symmetric, dtype, counts in (
        (32, True, torch.bfloat16, _TOKENS),
        (32, False, torch.float16, _TOKENS),
        (128, True, torch.bfloat16, range(1, 10)),  # vLLM 0.36 has a kernel for each of 1 to 8.
    ):
        form = four_bit.CompressedTensors(group, symmetric)
        weight = torch.randn(_OUTPUTS, _INPUTS) / _INPUTS**0.5
        tensors = {name.partition(".")[2]: one for name, one in form.pack("layer", weight).items()}
        kind = f"groups of {group}{'' if symmetric else ' with zero points'}, {dtype}"
        cases = _linear("compressed-tensors", form.config, tensors, weight.T, dtype, counts)
        for label, got, expected in cases:
            yield f"{kind}, {label}", got, expected


def int4_moe() -> Cases:
    """4-bit experts, in the one shape for which vLLM has a table tuned on Strix Halo."""
    from vllm.model_executor.layers.fused_moe.config import int4_w4a16_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts

    def experts(rows: int, columns: int) -> tuple[Any, Any, Any]:
        """Return all experts' packed weights and scales, and the chosen ones' true weights."""
        packed = torch.randint(256, (128, rows, columns // 2), dtype=torch.uint8)
        scales = _scales(128, rows, columns // _GROUP) * 4
        levels = torch.stack([packed[chosen] & 15, packed[chosen] >> 4], dim=-1).flatten(-2)
        true = (levels.float() - 8) * scales[chosen].repeat_interleave(_GROUP, -1)
        return packed.cuda(), scales.bfloat16().cuda(), true

    chosen, shares = torch.tensor([[3, 127], [64, 3]]), torch.tensor([[0.7, 0.3], [0.4, 0.6]])
    (up, up_scales, up_true), (down, down_scales, down_true) = experts(1536, 128), experts(128, 768)
    x, x_cpu = random(torch.bfloat16, 2, 128)
    config = int4_w4a16_moe_quant_config(up_scales, down_scales, None, None, block_shape=[0, 128])
    out = fused_experts(x, up, down, shares.cuda(), integers(chosen), quant_config=config)
    gate, value = torch.einsum("teoi,ti->teo", up_true, x_cpu).chunk(2, dim=-1)
    inner = functional.silu(gate) * value
    yield torch.bfloat16, out, torch.einsum("teoi,tei,te->to", down_true, inner, shares)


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


def _scales(*shape: int) -> Any:
    """Return powers of two, which every float format holds exactly."""
    return 2.0 ** torch.randint(-9, -7, shape)


def _pack(levels: Any, order: tuple[int, ...] = tuple(range(8))) -> Any:
    """Pack each run of eight 4-bit numbers along the last axis into one int32."""
    eights = levels.unflatten(-1, (-1, 8))[..., list(order)]
    return (eights << 4 * torch.arange(8)).sum(-1).to(torch.int32)


def _linear(
    method: str,
    config: dict[str, Any],
    tensors: dict[str, Any],
    weight: Any,
    dtype: Any = torch.bfloat16,
    counts: Iterable[int] = _TOKENS,
) -> Cases:
    """Load `tensors` into a linear layer as vLLM's loader does, and let vLLM pick the kernel."""
    from vllm.model_executor.layers.linear import RowParallelLinear
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.platforms import current_platform

    current_platform.verify_quantization(method)  # On ROCm this turns on Triton's AWQ kernel.
    with configured(), torch.device("cuda"):
        layer = RowParallelLinear(
            *weight.shape,
            bias=False,
            params_dtype=dtype,
            quant_config=get_quantization_config(method).from_config(config),
            prefix="layer",
        )
        for name, tensor in tensors.items():
            if name != "g_idx" or hasattr(layer, name):  # From 0.30 vLLM has no use for g_idx.
                getattr(layer, name).data.copy_(tensor)
        layer.quant_method.process_weights_after_loading(layer)
    # Up to vLLM 0.31, gfx1100's kernel adds up its partial sums in 16 bits.
    scale = 0.4 if torch.cuda.get_device_properties().gcnArchName.startswith("gfx110") else 1
    for tokens in counts:
        x, x_cpu = random(dtype, tokens, len(weight))
        yield f"{tokens} tokens", layer(x)[0] * scale, x_cpu @ weight * scale


def _present(*names: str) -> tuple[str, ...]:
    return names if hasattr(ops, "ggml_dequantize") else ()


def _exact_input(tokens: int, columns: int = _COLUMNS) -> Any:
    """Return activations that the kernels' rounding to 8 bits leaves as they are."""
    levels = torch.randint(-127, 128, (tokens, columns))
    levels[:, ::32] = 127
    return levels / 512
