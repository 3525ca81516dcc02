"""Stand-ins for the GGUF files that vLLM's kernel tests download: the same names, random blocks."""

from itertools import product

import gguf
import torch
from gpu_quantization import random_blocks

_TYPES = """IQ1_M IQ1_S IQ2_S IQ2_XS IQ3_S IQ3_XXS IQ4_NL IQ4_XS Q2_K Q3_K Q4_K Q5_K Q6_K
    Q4_0 Q5_0 Q8_0"""


def probe(folder: str) -> None:
    torch.manual_seed(0)
    for name, columns in product(_TYPES.split(), (256, 1024)):
        writer = gguf.GGUFWriter(f"{folder}/Quant_{name}_{columns}.gguf", "llama")
        for rows in (128, 72):
            blocks, kind, _ = random_blocks(name, rows, columns)
            writer.add_tensor(f"tensor_{rows}x{columns}", blocks.numpy(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
