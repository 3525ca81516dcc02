"""Measure one running server: what it answers, and how fast."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from msgspec import Meta, Struct

from rocmbuild.serving.client import Client
from rocmbuild.tuning.results import Load, Measurement, Token

_BEGINNINGS = ("The three largest planets are", "def is_prime(n):\n", "In 1969, the crew of")
_ANSWER_TOKENS = 32
# Speculative decoding gains only on text that can be predicted, so the prompts are real text.
_NOTES = (
    "The lighthouse was built of granite from a quarry on the mainland. Its keepers wrote down the"
    " wind, the tide and each passing ship. In winter the supply boat often could not land, and"
    " they lived on fish and biscuits. An electric lamp replaced the oil burner after a storm had"
    " broken the lens. Today the cottage is a museum, and seabirds nest on the roof of the store."
)
_TOKENS_PER_WORD = 1.25


class _Logprobs(Struct):
    tokens: list[str]
    top_logprobs: list[dict[str, float]]


class _Choice(Struct):
    logprobs: _Logprobs


class _Completion(Struct):
    choices: Annotated[list[_Choice], Meta(min_length=1)]


class _Usage(Struct):
    completion_tokens: int


class _Chat(Struct):
    usage: _Usage


def measure(client: Client, load: Load) -> Measurement:
    model = client.model(None).id
    tokens = min(_ANSWER_TOKENS, load.output_len)
    answers = tuple(_greedy_answer(client, model, text, tokens) for text in _BEGINNINGS)
    # The first requests of a size compile and tune kernels, so their time doesn't count.
    _, *speeds = (_speed(client, model, load, repeat) for repeat in range(load.repeats + 1))
    return Measurement(tuple(speeds), answers)


def difference(first: Measurement, second: Measurement) -> float:
    """Return the largest difference between two servers' greedy answers, as a log-probability.

    Two answers may diverge at a near tie, after which they can't be compared. At that token, the
    difference is how much less likely each server finds the other's token than its own.
    """
    largest = 0.0
    for answers in zip(first.answers, second.answers, strict=True):
        for one, other in zip(*answers, strict=True):
            if one.chosen != other.chosen:
                largest = max(largest, _shortfall(one, other), _shortfall(other, one))
                break
            largest = max(largest, abs(one.likeliest[one.chosen] - other.likeliest[one.chosen]))
    return largest


def _shortfall(own: Token, other: Token) -> float:
    return own.likeliest[own.chosen] - own.likeliest.get(other.chosen, float("-inf"))


def _greedy_answer(client: Client, model: str, text: str, tokens: int) -> tuple[Token, ...]:
    body = {"model": model, "prompt": text, "max_tokens": tokens, "temperature": 0, "logprobs": 10}
    body |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
    listed = client.ask("completions", _Completion, body).choices[0].logprobs
    return tuple(map(Token, listed.tokens, listed.top_logprobs))


def _speed(client: Client, model: str, load: Load, repeat: int) -> float:
    notes = itertools.cycle(_NOTES.split())
    text = " ".join(itertools.islice(notes, round(load.input_len / _TOKENS_PER_WORD)))

    def ask(number: int) -> int:
        # Each prompt starts differently, so that none comes from the prefix cache.
        question = f"{repeat}.{number}: {text}\nWrite a very long story about this place."
        body: dict[str, object] = {
            "model": model,
            "messages": [{"role": "user", "content": question}],
        }
        body |= {"max_tokens": load.output_len, "temperature": 0}
        return client.ask("chat/completions", _Chat, body).usage.completion_tokens

    started = time.monotonic()
    pool = ThreadPoolExecutor(load.concurrency)
    try:
        return sum(pool.map(ask, range(load.concurrency))) / (time.monotonic() - started)
    finally:
        pool.shutdown(wait=False)  # After Ctrl-C, the requests end when the server is stopped.
