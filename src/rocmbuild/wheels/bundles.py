"""clang's offload bundles, plain and compressed: which GPUs they hold kernels for.

The format is in LLVM's ClangOffloadBundler documentation. Nothing is read whole into memory.
"""

import io
import re
import struct
import tempfile
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import IO, NamedTuple

import zstandard

_PLAIN = b"__CLANG_OFFLOAD_BUNDLE__"
_COMPRESSED = b"CCOB"
# After the magic, version and method: the compressed size (from version 2), the size, a hash.
_COMPRESSED_HEADERS = {1: "<I8x", 2: "<II8x", 3: "<QQ8x"}
_BLOCK = 1 << 20
_MOST_ENTRIES = 1024
_MOST_BYTES = 16 << 30
_DYNSYM = 11


class DamagedBundle(Exception):
    pass


class CodeObject(NamedTuple):
    target: str
    file: IO[bytes]
    start: int
    size: int


def count_kernels(file: IO[bytes], start: int, size: int) -> Counter[str]:
    """Count the kernels for each target in the consecutive bundles in that part of `file`."""
    kernels: Counter[str] = Counter()
    for bundle in read(file, start, size):
        found: Counter[str] = Counter()
        for code in bundle:  # Variants of a target, such as gfx942:xnack+, repeat its kernels.
            found[code.target] = max(found[code.target], _kernels_in(*code[1:]))
        kernels.update(found)
    return kernels


def read(file: IO[bytes], start: int, size: int) -> Iterator[list[CodeObject]]:
    """Yield the code objects of each bundle in that part of `file`.

    They stay readable only until the next bundle is read.
    """
    position, end = start, start + size
    try:
        while (position := _skip_padding(file, position, end)) < end:
            if _read(file, position, 4) == _COMPRESSED:
                with tempfile.TemporaryFile() as plain:
                    position = _inflate(file, position, end, plain)
                    yield _read_plain(plain, 0, plain.tell())[0]
            else:
                bundle, position = _read_plain(file, position, end)
                yield bundle
    except (zlib.error, zstandard.ZstdError) as error:
        raise DamagedBundle(f"it doesn't decompress: {error}") from None


def covers(target: str, arch: str) -> bool:
    """Return whether code for `target`, such as gfx11-generic, runs on `arch`."""
    generic = {
        "gfx9-generic": r"gfx90[02469c]",
        "gfx9-4-generic": r"gfx9(42|50)",
        "gfx10-3-generic": r"gfx103\d",
        "gfx11-generic": r"gfx11[05]\d",
        "gfx12-generic": r"gfx120\d",
    }
    return bool(re.fullmatch(generic.get(target, re.escape(target)), arch))


def _read_plain(file: IO[bytes], start: int, end: int) -> tuple[list[CodeObject], int]:
    """Return the code objects of the bundle at `start`, and the offset at which it ends."""
    if _read(file, start, len(_PLAIN)) != _PLAIN:
        raise DamagedBundle("it doesn't start as an offload bundle does")
    (count,) = _unpack(file, start + len(_PLAIN), "<Q")
    if count > _MOST_ENTRIES:
        raise DamagedBundle(f"it claims {count} entries")
    cursor = last = start + len(_PLAIN) + 8
    found = []
    for _ in range(count):
        offset, size, length = _unpack(file, cursor, "<QQQ")
        if length > 1024 or start + offset + size > end:
            raise DamagedBundle("an entry lies outside it")
        entry = _read(file, cursor + 24, length).decode(errors="replace")
        cursor += 24 + length
        last = max(last, cursor, start + offset + size)
        # As in hipv4-amdgcn-amd-amdhsa--gfx942:xnack+.
        if size and (target := re.search(r"amdhsa-+(?:unknown-)?(gfx[\w-]+)", entry)):
            found.append(CodeObject(target[1], file, start + offset, size))
    return found, last


def _kernels_in(file: IO[bytes], start: int, size: int) -> int:
    """Count a code object's kernels. Each exports a descriptor whose name ends in `.kd`."""
    if _read(file, start, 4) != b"\x7fELF":
        return 0  # Bitcode, which has to be linked before it can run.
    table, entry_size, count = _unpack(file, start + 0x28, "<Q10xHH")
    if table + entry_size * count > size:
        raise DamagedBundle("a code object is cut short")
    sections = [_unpack(file, start + table + n * entry_size, "<4xI16xQQI") for n in range(count)]
    for kind, _, _, link in sections:
        if kind == _DYNSYM and link < count:
            _, offset, length, _ = sections[link]
            if offset + length > size:
                raise DamagedBundle("a code object is cut short")
            total, carry = 0, b""
            for block in _blocks(file, start + offset, start + offset + length):
                total += (carry + block).count(b".kd\0")
                carry = block[-3:]
            return total
    return 0


def _inflate(file: IO[bytes], start: int, end: int, plain: IO[bytes]) -> int:
    """Write the compressed bundle at `start` to `plain`, and return where it ends."""
    version, method = _unpack(file, start + 4, "<HH")
    if version not in _COMPRESSED_HEADERS or method > 1:
        raise DamagedBundle(f"its compression is unknown (version {version}, method {method})")
    layout = _COMPRESSED_HEADERS[version]
    size = _unpack(file, start + 8, layout)[-1]
    if size > _MOST_BYTES:
        raise DamagedBundle(f"it claims to unpack to {size} bytes")
    inflater = zstandard.ZstdDecompressor().decompressobj() if method else zlib.decompressobj()
    position = start + 8 + struct.calcsize(layout)
    # Small reads limit the output of one call: zstd packs a run of zeros 32,000 to 1.
    for block in _blocks(file, position, end, 2048):
        plain.write(inflater.decompress(block))
        position += len(block)
        if inflater.eof or plain.tell() > size:
            break
    if not inflater.eof or plain.tell() != size:
        raise DamagedBundle("it doesn't unpack to the size that it states")
    return position - len(inflater.unused_data)


def _skip_padding(file: IO[bytes], position: int, end: int) -> int:
    for block in _blocks(file, position, end, io.DEFAULT_BUFFER_SIZE):
        rest = block.lstrip(b"\0")
        position += len(block) - len(rest)
        if rest:
            break
    return position


def _blocks(file: IO[bytes], start: int, end: int, step: int = _BLOCK) -> Iterator[bytes]:
    for position in range(start, end, step):
        yield _read(file, position, min(step, end - position))


def _unpack(file: IO[bytes], position: int, layout: str) -> tuple[int, ...]:
    return struct.unpack(layout, _read(file, position, struct.calcsize(layout)))


def _read(file: IO[bytes], position: int, size: int) -> bytes:
    file.seek(position)
    if len(data := file.read(size)) < size:
        raise DamagedBundle("it is cut short")
    return data
