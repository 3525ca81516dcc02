"""Compare the gfx11 kernels of two wheels, byte for byte. Only PC-relative offsets are masked."""

import hashlib
import io
import re
import struct
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from elftools.elf.elffile import ELFFile
from elftools.elf.sections import SymbolTableSection

from rocmbuild.wheels import bundles

# s_getpc_b64, perhaps s_delay_alu or s_waitcnt, then s_add_u32 and s_addc_u32 with a literal each.
_ADDRESS = re.compile(
    rb"\x00\x47.\xbe(?:...\xbf)*.\xff.\x80(?P<low>....)(?:...\xbf)*.\xff.\x82(?P<high>....)",
    re.DOTALL,
)
# A descriptor says how far its kernel's code lies from itself.
_ENTRY_OFFSET = slice(16, 24)


def compare(reference: Path, wheel: Path) -> dict[str, object]:
    theirs, ours = digests(reference), digests(wheel)
    different = sorted(name for name in ours if ours[name] != theirs.get(name))
    omitted = theirs.keys() - ours.keys()
    return {
        "identical": len(ours) - len(different),
        "different": len(different),
        "omitted": len(omitted),
        "different_families": dict(Counter(map(_family, different))),
        "omitted_families": dict(Counter(map(_family, sorted(omitted)))),
    }


def digests(wheel: Path) -> dict[str, set[str]]:
    """By library and kernel. A static kernel may be in several objects."""
    found = defaultdict(set)
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".so")):
            library = io.BytesIO(archive.read(name))
            if not (section := ELFFile(library).get_section_by_name(".hip_fatbin")):
                continue
            for bundle in bundles.read(library, section["sh_offset"], section["sh_size"]):
                for code in bundle:
                    code.file.seek(code.start)
                    for kernel, digest in _Object(code.file.read(code.size)).kernels():
                        found[f"{name} {code.target} {kernel}"].add(digest)
    return found


class _Object:
    def __init__(self, image: bytes) -> None:
        elf = ELFFile(io.BytesIO(image))
        table = elf.get_section_by_name(".symtab") or elf.get_section_by_name(".dynsym")
        assert isinstance(table, SymbolTableSection)
        self._contents: dict[int, bytes] = {}
        self._functions: set[int] = set()
        self._addresses: dict[str, int] = {}
        for symbol in table.iter_symbols():
            address, size = symbol["st_value"], symbol["st_size"]
            if size and (start := next(elf.address_offsets(address, size), None)):
                self._contents[address] = image[start : start + size]
                self._addresses[symbol.name] = address
                if symbol["st_info"]["type"] == "STT_FUNC":
                    self._functions.add(address)

    def kernels(self) -> Iterator[tuple[str, str]]:
        for name, address in self._addresses.items():
            if name.endswith(".kd"):
                descriptor = bytearray(self._contents[address])
                descriptor[_ENTRY_OFFSET] = bytes(8)
                code = self._with_all_it_uses(self._addresses[name[:-3]], set())
                yield name[:-3], hashlib.sha256(descriptor + code).hexdigest()

    def _with_all_it_uses(self, address: int, seen: set[int]) -> bytes:
        """A function with its offsets masked, then each function and table that they lead to."""
        if address in seen or address not in self._functions:
            return b"" if address in seen else self._contents.get(address, b"")
        seen.add(address)
        code, used = bytearray(self._contents[address]), b""
        for match in _ADDRESS.finditer(self._contents[address]):
            (distance,) = struct.unpack("<q", match["low"] + match["high"])
            target = address + match.start() + 4 + distance
            # A long jump stays inside the function, and is part of its code.
            if match.start() % 4 == 0 and not address < target < address + len(code):
                for half in ("low", "high"):
                    code[slice(*match.span(half))] = bytes(4)
                used += self._with_all_it_uses(target, seen)
        return bytes(code) + used


def _family(kernel: str) -> str:
    """The function's own name, from its mangled one."""
    rest, name = re.sub(r".* _Z[NL]*", "", kernel), kernel
    while length := re.match(r"L?(\d+)", rest):
        end = length.end() + int(length[1])
        name, rest = rest[length.end() : end], rest[end:]
    return name
