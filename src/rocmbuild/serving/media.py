"""Encode a generated test image and video, or the user's files, as data URLs."""

import base64
import mimetypes
import struct
import zlib
from pathlib import Path

from rocmbuild import files
from rocmbuild.errors import UsageError

COLOUR = "red"
_SIDE, _SQUARE = 224, 96
_FRAMES, _RATE = 8, 2


def image() -> str:
    """Return a data URL of a red square on white."""
    return _data_url("image/png", _png((_SIDE - _SQUARE) // 2))


def video() -> str:
    """Return a data URL of a video in which the red square moves to the right.

    The video is PNG frames in an AVI file, which needs no encoder.
    """
    frames = [_png(n * (_SIDE - _SQUARE) // (_FRAMES - 1)) for n in range(_FRAMES)]
    largest = max(map(len, frames))
    main = struct.pack("<10I16x", 1_000_000 // _RATE, 0, 0, 0, _FRAMES, 0, 1, largest, _SIDE, _SIDE)
    stream = struct.pack(
        "<4s4s12x5Ii4x4H", b"vids", b"MPNG", 1, _RATE, 0, _FRAMES, largest, -1, 0, 0, _SIDE, _SIDE
    )
    bitmap = struct.pack("<3I2H4s20x", 40, _SIDE, _SIDE, 1, 24, b"MPNG")
    streams = _riff(b"LIST", b"strl", _riff(b"strh", stream), _riff(b"strf", bitmap))
    headers = _riff(b"LIST", b"hdrl", _riff(b"avih", main), streams)
    movie = _riff(b"LIST", b"movi", *(_riff(b"00dc", frame) for frame in frames))
    return _data_url("video/x-msvideo", _riff(b"RIFF", b"AVI ", headers, movie))


def of_file(path: Path, kind: str) -> str:
    """Return the file at `path` as a data URL. `kind` is "image" or "video"."""
    content = files.read_bytes(files.expand(path), kind, files.MOST_DATA)
    if not content:
        raise UsageError(f"The {kind} {path} is empty.", f"Leave out --{kind} to use the sample.")
    # vLLM goes by the content, so a type that Python doesn't know needn't be exact.
    guessed = mimetypes.guess_type(path.name)[0] or ""
    return _data_url(guessed if guessed.startswith(f"{kind}/") else f"{kind}/unknown", content)


def _data_url(media_type: str, content: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"


def _png(left: int) -> bytes:
    def chunk(kind: bytes, body: bytes) -> bytes:
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    white, red, margin = b"\xff\xff\xff", b"\xff\0\0", (_SIDE - _SQUARE) // 2
    blank = b"\0" + white * _SIDE  # Each row starts with its filter, and 0 is none.
    crossed = b"\0" + white * left + red * _SQUARE + white * (_SIDE - _SQUARE - left)
    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">2I2B3x", _SIDE, _SIDE, 8, 2))
        + chunk(b"IDAT", zlib.compress(blank * margin + crossed * _SQUARE + blank * margin))
        + chunk(b"IEND", b"")
    )


def _riff(kind: bytes, *parts: bytes) -> bytes:
    body = b"".join(parts)
    return kind + struct.pack("<I", len(body)) + body + b"\0" * (len(body) % 2)
