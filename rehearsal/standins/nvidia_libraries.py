"""Empty stand-ins for the NVIDIA libraries that the public torch links to.

They travel inside the stand-in torch, so the product's guard against CUDA packages stays on.
"""

import re
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

_LIBRARY = re.compile(r"lib(cu|nccl|nvshmem|nvrtc|nvjpeg)")
_SYMBOL = re.compile(r"_*(cu[A-Za-z]|nccl|nvshmem|nvrtc)")
_NO_DEVICE = 100


def write_stubs(folder: Path, users: list[Path]) -> None:
    """Write into `folder` each NVIDIA library that `users` need, with the symbols they import."""
    libraries: set[str] = set()
    versioned: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    plain: set[str] = set()
    for user in users:
        text = subprocess.check_output(["objdump", "-p", user], text=True)
        libraries.update(filter(_LIBRARY.match, re.findall(r"NEEDED\s+(\S+)", text)))
        owners = {
            version: library
            for library, block in re.findall(r"required from (\S+):\n((?:\s+0x.*\n)+)", text)
            for version in re.findall(r"(\S+)\n", block)
        }
        imports = subprocess.check_output(["nm", "-D", "--undefined-only", "-j", user], text=True)
        for entry in imports.split():
            symbol, _, version = entry.partition("@")
            if _LIBRARY.match(owners.get(version, "")):
                versioned[owners[version]][version].add(symbol)
            elif not version and _SYMBOL.match(symbol):
                plain.add(symbol)
    for library in sorted(libraries):
        _compile(folder / library, versioned[library], plain if "cudart" in library else set())


def _compile(target: Path, versions: dict[str, set[str]], plain: set[str]) -> None:
    source = "".join(map(_definition, sorted(plain.union(*versions.values()))))
    script = "".join(
        f"{version} {{ {'; '.join(sorted(symbols))}; }};\n" for version, symbols in versions.items()
    )
    with tempfile.NamedTemporaryFile("w") as script_file:
        print(script or "{ global: *; };", file=script_file, flush=True)
        link = f"-Wl,-soname,{target.name},--version-script,{script_file.name}"
        command = ["gcc", "-shared", "-fPIC", "-w", "-xc", "-", link, "-o", str(target)]
        subprocess.run(command, input=source, text=True, check=True)


def _definition(symbol: str) -> str:
    if re.search("Get(Error|Status)(String|Name)", symbol):
        return f'const char *{symbol}() {{ return "the stand-in torch has no GPU"; }}\n'
    return f"long {symbol}() {{ return {_NO_DEVICE}; }}\n"
