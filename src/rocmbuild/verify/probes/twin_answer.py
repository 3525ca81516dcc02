"""Make a twin (a tiny model), and have vLLM answer each scene's requests on the GPU.

A scene is a batch of requests that are sent together.
"""

import base64
import importlib.util
import io
import json
import random
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import twin_engine

QUESTION = "What is shown?"
# Listing every token at each position of a prompt would take most of the time.
_LISTED_FOR_A_PROMPT = 64
Maker = Callable[[dict[str, Any], Path], tuple[Path, Path]]


@dataclass(frozen=True)
class TwinRequest:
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

    def batch(self) -> list[TwinRequest]:
        return [
            TwinRequest("a short prompt that ends first", self._tokens(5), length=4),
            TwinRequest("a decode across a block's end", self._tokens(self._whole_blocks(64) - 3)),
            TwinRequest("a prompt in chunks", self._long),
        ]

    def prefix(self) -> list[TwinRequest]:
        long, block = self._long, self._block
        # No other prompt has the token 0.
        near = [*long[: block - 1], 0, *self._tokens(4)]
        # The last block is the one for which a hybrid model has kept its state too.
        moved = [*long[-1 - block : -1], 0]
        return [
            TwinRequest(
                "a cached prefix", [*long[:-1], 0, *self._tokens(10)], cached=(1, len(long))
            ),
            TwinRequest(
                "a prefix that differs in a block's last token", near, cached=(0, block - 1)
            ),
            TwinRequest("a cached block at another position", moved, cached=(0, 0)),
        ]

    def sampling(self) -> list[TwinRequest]:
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
            TwinRequest(
                f"{name} in reused blocks", [*self._tokens(2 + n), favoured[0]], None, way, 12
            )
            for n, (name, way) in enumerate(ways.items())
        ]
        ending = {"logit_bias": {self._end_token: 50}}
        return [TwinRequest("an end token", self._tokens(4), None, ending, 1, True), *requests]

    def image(self) -> list[TwinRequest]:
        """Two images that MiniCPM-V cuts into slices. Their prompts have the same tokens."""
        from PIL import Image

        urls = []
        for frame in _frames(2, 12, 20):
            Image.fromarray(frame).save(file := io.BytesIO(), "png")
            urls.append(_data_url("image/png", file.getvalue()))
        return [
            TwinRequest("an image", media=("image", urls[0])),
            TwinRequest("another image of the same size", media=("image", urls[1]), cached=(0, 32)),
        ]

    def video(self) -> list[TwinRequest]:
        if not importlib.util.find_spec("cv2"):  # The user has left out vLLM's video decoder.
            return []
        import cv2

        frames = _frames(2, 6, 8)
        with tempfile.NamedTemporaryFile(suffix=".mp4") as file:
            writer = cv2.VideoWriter(file.name, cv2.VideoWriter.fourcc(*"mp4v"), 2, (256, 192))
            for frame in frames:
                writer.write(frame)
            writer.release()
            return [
                TwinRequest("an MP4 file", media=("video", _data_url("video/mp4", file.read())))
            ]

    def _tokens(self, count: int) -> list[int]:
        """Return ASCII characters. After broken UTF-8, vLLM repeats the prompt in the text."""
        return self._random.choices(range(1, 94), k=count)

    def _whole_blocks(self, at_least: int) -> int:
        return -(-at_least // self._block) * self._block


def _make(twin: dict[str, Any], folder: Path) -> tuple[Path, Path]:
    import twin_model

    twin_model.make(twin, folder)
    return folder, folder


def probe(
    twin: dict[str, Any],
    scenes: list[str],
    device: int,
    flags: dict[str, Any],
    results: str,
    make: Maker = _make,
) -> None:
    """Append a line to the file `results` after each scene, so that a crash loses no other.

    `make` returns the checkpoint for vLLM, and the one with the same weights for transformers.
    """
    twin_engine.use_only(device)
    # Where there is a GPU, transformers would give the reference's CPU tensors to these packages.
    sys.modules.update(dict.fromkeys(("fla", "causal_conv1d")))  # type: ignore[arg-type]
    from twin_model import Reference

    with tempfile.TemporaryDirectory() as folder:
        checkpoint, plain = make(twin, Path(folder))
        reference = Reference(twin["architecture"], plain)
        engine = twin_engine.start(twin, checkpoint, flags)
        cache = engine.llm_engine.vllm_config.cache_config
        print(f"# The KV cache has {cache.num_gpu_blocks} blocks of {cache.block_size} tokens.")
        script = Scenes(cache.block_size, engine.get_tokenizer().eos_token_id)
        for scene in scenes:
            requests = getattr(script, scene)()
            replies = zip(requests, _send(engine, requests), strict=True)
            line = {
                "replies": [_compare(reference, *pair) for pair in replies],
                "lacks_default_kv_cache": twin_engine.lacks_default_kv_cache(engine),
            }
            with Path(results).open("a") as file:
                print(json.dumps(line), file=file)


def _frames(count: int, rows: int, columns: int) -> Any:
    """Return squares of random colours. No picture is square, so that swapped sides show."""
    import numpy

    colours = numpy.random.default_rng(0).integers(256, size=(count, rows, columns, 3))
    return colours.astype(numpy.uint8).repeat(32, axis=1).repeat(32, axis=2)


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _send(engine: Any, requests: list[TwinRequest]) -> Any:
    from vllm import SamplingParams

    if not requests:
        return []
    # Up to vLLM 0.23, one model runner takes -1 for no log-probabilities, and not for all.
    vocabulary = engine.llm_engine.model_config.get_vocab_size()
    sampling = [
        SamplingParams(
            **{"temperature": 0} | one.sampling,
            seed=number,
            max_tokens=one.length + one.ends_itself,
            ignore_eos=not one.ends_itself,
            logprobs=vocabulary,
            prompt_logprobs=None if one.cached else _LISTED_FOR_A_PROMPT,
        )
        for number, one in enumerate(requests)
    ]
    if chats := [_chat(*one.media) for one in requests if one.media]:
        thinking = {"enable_thinking": False}
        return engine.chat(chats, sampling, use_tqdm=False, chat_template_kwargs=thinking)
    prompts = [{"prompt_token_ids": one.prompt} for one in requests]
    return engine.generate(prompts, sampling, use_tqdm=False)


def _chat(kind: str, url: str) -> list[dict[str, object]]:
    media = {"type": f"{kind}_url", f"{kind}_url": {"url": url}}
    return [{"role": "user", "content": [media, {"type": "text", "text": QUESTION}]}]


def _compare(reference: Any, request: TwinRequest, reply: Any) -> dict[str, object]:
    (answer,) = reply.outputs
    rows = [*(reply.prompt_logprobs or [])[1:], *answer.logprobs]
    listed = [{token: one.logprob for token, one in row.items()} for row in rows]
    inputs = (
        reference.chat(QUESTION, *request.media)
        if request.media
        else reference.tokens(request.prompt)
    )
    compared: dict[str, object] = reference.compare(
        inputs, list(reply.prompt_token_ids), list(answer.token_ids), listed
    )
    return compared | {
        "request": request.name,
        "sampling": request.sampling,
        "length": request.length,
        "text": answer.text,
        "cached": reply.num_cached_tokens or 0,
        "expected_cached": request.cached,
    }
