"""Compile a kernel for each target, which takes no GPU."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit  # type: ignore[untyped-decorator]
def double(values, block: tl.constexpr):  # type: ignore[no-untyped-def]
    places = values + tl.arange(0, block)
    tl.store(places, tl.load(places) * 2)


def probe(archs: list[str]) -> dict[str, int]:
    """Return the machine number in the code object's ELF header, for each target."""
    source = triton.compiler.ASTSource(
        double, signature={"values": "*fp32", "block": "constexpr"}, constexprs={"block": 64}
    )
    machines = {}
    for arch in archs:
        wavefront = 64 if arch.startswith("gfx9") else 32
        code = triton.compile(source, target=GPUTarget("hip", arch, wavefront)).asm["hsaco"]
        machines[arch] = code[0x30] if code.startswith(b"\x7fELF") else 0
    return machines
