"""The requests of the `answer` check. A scene is a batch of requests that are sent together."""

import base64
import importlib.util
import io
import random
import tempfile
from dataclasses import dataclass, field
from typing import Any

QUESTION = "What is shown?"


@dataclass(frozen=True)
class Request:
    name: str
    prompt: list[int] = field(default_factory=list)
    media: tuple[str, str] | None = None
    """The kind and the data URL of an image or a video, which goes into a chat with QUESTION."""
    sampling: dict[str, Any] = field(default_factory=dict)
    length: int = 8
    ends_itself: bool = False
    """Whether the end token, and not a limit, ends the answer at that length."""
    cached: tuple[int, int] | None = None
    """The fewest and the most tokens that may come from the prefix cache.

    vLLM reads that cache only if it needn't return the prompt's log-probabilities. So those are
    compared for the other requests.
    """


class Scenes:
    """Each method is a scene, for a KV cache with blocks of `block` tokens."""

    def __init__(self, block: int, end_token: int) -> None:
        self._block, self._end_token, self._random = block, end_token, random.Random(0)
        # This prompt has several blocks, and with the others of its batch needs more than a step.
        self._long = self._tokens(self._whole_blocks(max(160, 2 * block)) + 1)

    def batch(self) -> list[Request]:
        return [
            Request("a short prompt that ends first", self._tokens(5), length=4),
            Request("a decode across a block's end", self._tokens(self._whole_blocks(64) - 3)),
            Request("a prompt in chunks", self._long),
        ]

    def prefix(self) -> list[Request]:
        long, block = self._long, self._block
        # No other prompt has the token 0.
        near = [*long[: block - 1], 0, *self._tokens(4)]
        # The last block is the one for which a hybrid model has kept its state too.
        moved = [*long[-1 - block : -1], 0]
        return [
            Request("a cached prefix", [*long[:-1], 0, *self._tokens(10)], cached=(1, len(long))),
            Request("a prefix that differs in a block's last token", near, cached=(0, block - 1)),
            Request("a cached block at another position", moved, cached=(0, 0)),
        ]

    def sampling(self) -> list[Request]:
        # The bias makes the twin repeat three tokens, until the penalties outweigh it.
        favoured = self._tokens(3)
        bias = dict(zip(favoured, (20, 18, 16), strict=True))
        penalties = {"repetition_penalty": 1.5, "frequency_penalty": 1.5, "presence_penalty": 2}
        ways: dict[str, dict[str, Any]] = {
            "penalties": {"logit_bias": bias, **penalties},
            "a low temperature": {"temperature": 0.1},
            "top-k": {"temperature": 2, "top_k": 8},
            "top-p": {"temperature": 1, "top_p": 0.3},
            "min-p": {"temperature": 1.5, "min_p": 0.3},
            "a high temperature": {"temperature": 2},
        }
        requests = [
            Request(f"{name} in reused blocks", [*self._tokens(2 + n), favoured[0]], None, way, 12)
            for n, (name, way) in enumerate(ways.items())
        ]
        ending = {"logit_bias": {self._end_token: 50}}
        return [Request("an end token", self._tokens(4), None, ending, 1, True), *requests]

    def image(self) -> list[Request]:
        """Two images that MiniCPM-V cuts into slices. Their prompts have the same tokens."""
        from PIL import Image

        urls = []
        for frame in _frames(2, 12, 20):
            Image.fromarray(frame).save(file := io.BytesIO(), "png")
            urls.append(_data_url("image/png", file.getvalue()))
        return [
            Request("an image", media=("image", urls[0])),
            Request("another image of the same size", media=("image", urls[1]), cached=(0, 32)),
        ]

    def video(self) -> list[Request]:
        if not importlib.util.find_spec("cv2"):  # The user has left out vLLM's video decoder.
            return []
        import cv2

        frames = _frames(2, 6, 8)
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            writer = cv2.VideoWriter(file.name, cv2.VideoWriter.fourcc(*"mp4v"), 2, (256, 192))
            for frame in frames:
                writer.write(frame)
            writer.release()
            return [Request("an MP4 file", media=("video", _data_url("video/mp4", file.read())))]

    def _tokens(self, count: int) -> list[int]:
        """Return ASCII characters. After broken UTF-8, vLLM repeats the prompt in the text."""
        return self._random.choices(range(1, 94), k=count)

    def _whole_blocks(self, at_least: int) -> int:
        return -(-at_least // self._block) * self._block


def _frames(count: int, rows: int, columns: int) -> Any:
    """Return squares of random colours. No picture is square, so that swapped sides show."""
    import numpy

    colours = numpy.random.default_rng(0).integers(256, size=(count, rows, columns, 3))
    return colours.astype(numpy.uint8).repeat(32, axis=1).repeat(32, axis=2)


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
