"""Measure one running server: what it answers, and how fast."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from rocmbuild.errors import CheckError
from rocmbuild.serving.client import Client, Completion
from rocmbuild.serving.smoke import shows_nan
from rocmbuild.tuning.results import LIKELIEST, Answer, Measurement, Token, TuningLoad

# Speculative decoding gains only on text that can be predicted, so the prompts are real text.
_NOTES = (
    "The lighthouse was built of granite from a quarry on the mainland. Its keepers wrote down the"
    " wind, the tide and each passing ship. In winter the supply boat often could not land, and"
    " they lived on fish and biscuits. An electric lamp replaced the oil burner after a storm had"
    " broken the lens. Today the cottage is a museum, and seabirds nest on the roof of the store."
)
_HEROES = ("a widow", "a smuggler", "an old dog", "two sisters", "a map maker", "a robot", "a king")
_TOKENS_PER_WORD = 1.25
_FIX = "Run rocmbuild smoke on this server, and rocmbuild verify."


def measure(client: Client, load: TuningLoad) -> Measurement:
    """Time the load, and return the speeds with the answers to those very requests."""
    model = client.model(None).id
    speeds: list[float] = []
    answers: list[Answer] = []
    for repeat in range(load.repeats + 1):
        numbers = range(repeat * load.concurrency, (repeat + 1) * load.concurrency)
        bodies = [_request(model, load, number) for number in numbers]
        started = time.monotonic()
        replies = _ask_at_once(client, bodies)
        seconds = time.monotonic() - started
        speeds.append(sum(map(_tokens_in, replies)) / seconds)
        answers += map(_answer_of, replies)
    # The first requests of a size compile and tune kernels, so their time doesn't count.
    return Measurement(tuple(speeds[1:]), tuple(answers))


def _request(model: str, load: TuningLoad, number: int) -> dict[str, object]:
    # The prompts differ throughout, so that none comes from the prefix cache, and so that a request
    # which reads another's cache gives another answer.
    words, start = itertools.cycle(_NOTES.split()), 11 * number % len(_NOTES.split())
    notes = itertools.islice(words, start, start + round(load.input_len / _TOKENS_PER_WORD))
    hero = _HEROES[number % len(_HEROES)]
    question = f"{number}: Write a very long story about {hero} in this place.\n{' '.join(notes)}"
    return {
        "model": model,
        "messages": [{"role": "user", "content": question}],
        "max_tokens": load.output_len,
        "temperature": 0,
        "repetition_penalty": 1,  # Under a model's own penalty, the likeliest token might lose.
        "logprobs": True,
        "top_logprobs": LIKELIEST,
        "return_tokens_as_token_ids": True,
    }


def _ask_at_once(client: Client, bodies: list[dict[str, object]]) -> list[Completion]:
    pool = ThreadPoolExecutor(len(bodies))
    try:
        return list(pool.map(lambda body: client.ask("chat/completions", Completion, body), bodies))
    finally:
        pool.shutdown(wait=False)  # After Ctrl-C, the requests end when the server is stopped.


def _tokens_in(reply: Completion) -> int:
    if not reply.usage:
        raise CheckError("The server gave no count of its answer's tokens.", _FIX)
    if reply.usage.completion_tokens < 1:
        raise CheckError("The server gave an empty answer.", _FIX)
    return reply.usage.completion_tokens


def _answer_of(reply: Completion) -> Answer:
    choice, said = reply.choices[0], reply.choices[0].message
    if shows_nan(said.content or "") or shows_nan(said.thought):
        raise CheckError("The server answered with a run of '!', the sign of NaN.", _FIX)
    if not (choice.logprobs and choice.logprobs.content):
        raise CheckError(
            "The server gave no log-probabilities, so its answers can't be compared.",
            "Leave out any flag that turns them off, such as --max-logprobs.",
        )
    return tuple(
        Token(token.token, {one.token: one.logprob for one in (*token.top_logprobs, token)})
        for token in choice.logprobs.content
    )
