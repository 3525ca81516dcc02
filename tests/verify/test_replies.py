"""How the `answer` check judges one reply."""

import math
import random

import pytest

from rocmbuild.verify.answer import LIMIT, Reply, Sampling

WAYS = [
    Sampling(),
    Sampling(temperature=0.1),
    Sampling(temperature=2, top_k=8),
    Sampling(temperature=1, top_p=0.3),
    Sampling(temperature=1.5, min_p=0.3),
    Sampling(temperature=2),
    Sampling(logit_bias={1: 20, 2: 18, 3: 16}, repetition_penalty=1.5, frequency_penalty=1.5),
    Sampling(logit_bias={1: 20, 2: 18, 3: 16}, presence_penalty=5),
]


def reply(**changes):
    fields = {"length": 2, "prompt": [1], "expected_prompt": [1], "answer": [0, 1]}
    fields |= {"errors": [0.01] * 30, "logits": [{0: 2.0, 1: 1.0}, {0: 0.0, 1: 3.0}]}
    return Reply(**fields | changes)


def sample(dice, way, logits, prompt, earlier):
    """A sampler that is written apart from the one under test."""
    scores = [logit + way.logit_bias.get(n, 0) for n, logit in logits.items()]
    for n in {*prompt, *earlier}:
        scores[n] = min(scores[n] / way.repetition_penalty, scores[n] * way.repetition_penalty)
    for n in set(earlier):
        scores[n] -= way.presence_penalty + way.frequency_penalty * earlier.count(n)
    ranked = sorted(logits, key=scores.__getitem__, reverse=True)
    if not way.temperature:
        return ranked[0]
    weights = [math.exp((scores[n] - max(scores)) / way.temperature) for n in ranked]
    weights = [weight for weight in weights[: way.top_k or None] if weight >= way.min_p]
    while sum(weights[:-1]) >= way.top_p * sum(map(math.exp, _scaled(scores, way))):
        weights.pop()
    return dice.choices(ranked[: len(weights)], weights)[0]


def _scaled(scores, way):
    return [(score - max(scores)) / way.temperature for score in scores]


def sampled(seed, asked, used):
    dice, answer, rows = random.Random(seed), [], []
    for _ in range(12):
        rows.append({n: round(dice.gauss(0, 1.7), 2) for n in range(60)})  # With some ties.
        answer.append(sample(dice, used, rows[-1], [1], answer))
    return reply(sampling=asked, length=12, answer=answer, logits=rows)


@pytest.mark.parametrize("way", WAYS)
def test_a_sound_sampler_always_passes(way):
    assert [sampled(seed, way, way).problem for seed in range(10)] == [None] * 10


@pytest.mark.parametrize(
    ("asked", "used"),
    [
        (WAYS[0], WAYS[5]),
        (WAYS[1], Sampling(temperature=1.5)),
        (WAYS[2], WAYS[5]),
        (WAYS[3], Sampling(temperature=1)),
        (WAYS[4], Sampling(temperature=1.5)),
        (WAYS[6], Sampling(logit_bias=WAYS[6].logit_bias, repetition_penalty=1.5)),
        (WAYS[6], Sampling(logit_bias=WAYS[6].logit_bias, frequency_penalty=1.5)),
        (WAYS[7], Sampling(presence_penalty=5)),
    ],
)
def test_a_sampler_that_ignores_a_parameter_fails(asked, used):
    assert "is not one that its logits allow" in sampled(0, asked, used).problem


def test_a_sampler_that_is_never_random_fails():
    assert "should be random" in sampled(0, WAYS[5], WAYS[0]).problem


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"prompt": [2]}, "prompt of 1 tokens differs"),
        ({"length": 3}, "has 2 tokens, not 3"),
        ({"cached": 0, "expected_cached": (1, 16)}, "0 tokens came from the prefix cache"),
        ({"cached": 32, "expected_cached": (0, 16)}, "32 tokens came from the prefix cache"),
        ({"errors": [0.01] * 99 + [3 * LIMIT] + [0.01] * 99}, "log-probabilities differ"),
        ({"errors": [1.1 * LIMIT] * 3}, "log-probabilities differ"),
        ({"errors": [0.01, math.nan]}, "by nan"),
        ({"errors": [math.inf]}, "by nan"),
        ({"errors": []}, "by nan"),
        ({"answer": [0, 0]}, "token 2 of the answer"),
        ({"text": "a\x1bc", "expected_text": "ab"}, r"the text is 'a\x1bc'"),
    ],
)
def test_each_way_of_being_wrong_is_named(changes, said):
    assert said in reply(**changes).problem


def test_one_noisy_position_and_a_broken_last_character_pass():
    noisy = [0.01] * 20 + [1.5 * LIMIT] + [0.01] * 20
    assert reply(errors=noisy, text="ab", expected_text="ab\ufffd").problem is None
