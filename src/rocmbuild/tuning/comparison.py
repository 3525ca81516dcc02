"""Decide whether a candidate's greedy answers are as good as those of the untuned server."""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from rocmbuild.errors import CheckError
from rocmbuild.tuning.results import LIKELIEST, Answer, Token


class Difference(NamedTuple):
    """How far apart two servers' log-probabilities are."""

    worst: float
    typical: float
    """The root mean square over the tokens."""


class _Likeness(NamedTuple):
    """How much a stretch of an answer is like text. Each measure lies between 0 and 1."""

    variety: float
    """The share of its tokens that are distinct. A loop has little."""
    confidence: float
    """The geometric mean of its tokens' probabilities."""
    familiarity: float
    """The share of its tokens that the untuned server considered in other answers."""


_TIMES_THE_NOISE = 3
# Two starts often agree exactly, but another kernel rounds differently, and a logit of 16 or more
# in bfloat16 has steps of 0.125.
_LEAST_LIMIT = Difference(worst=0.5, typical=0.15)
# A limit that is three times as large as this would let nonsense pass.
_MOST_NOISE = 2.0
_STRETCH = 24
_SIGNS = ("repeats itself", "is unsure of every token", "has tokens that don't belong to the text")


class Baseline:
    """The answers of two untuned starts, and the limits that follow from their noise.

    `tolerance`, if given, replaces the limits for the log-probabilities.
    """

    def __init__(
        self, first: Sequence[Answer], second: Sequence[Answer], tolerance: float | None = None
    ) -> None:
        noise = difference(first, second)
        if noise.worst > (most := _MOST_NOISE if tolerance is None else tolerance):
            raise CheckError(
                f"Two starts with the same settings give answers that differ {_by(noise.worst)}."
                f" Candidates can be judged only if that noise is at most {most:g}.",
                "Run rocmbuild verify, or raise --tolerance. Then pass --again.",
            )
        self._answers = first
        self._limit = Difference(
            *(
                max(least, _TIMES_THE_NOISE * found) if tolerance is None else tolerance
                for least, found in zip(_LEAST_LIMIT, noise, strict=True)
            )
        )
        self._shortest = min(map(len, (*first, *second)))
        self._considered = _considered(first, second)
        self._texts_with = Counter(name for names in set(self._considered) for name in names)
        untuned = (*self._stretches(first), *self._stretches(second))
        # Sound answers vary, so only a stretch that is far below the untuned server's worst counts.
        self._least = [min(values) / 2 - 0.1 for values in zip(*untuned, strict=True)]

    def fault_in(self, answers: Sequence[Answer]) -> str | None:
        """Return what is wrong with a candidate's answers to the same requests, or None."""
        apart, limit = difference(self._answers, answers), self._limit
        if math.isinf(apart.worst):
            return "its answers differ altogether"
        if apart.worst > limit.worst:
            return f"its answers differ by {apart.worst:.2f}; the limit is {limit.worst:.2f}"
        if apart.typical > limit.typical:
            return (
                f"its answers differ by {apart.typical:.2f} on average;"
                f" the limit is {limit.typical:.2f}"
            )
        # Past a near tie, two answers can't be compared token by token. The rest has to be text.
        if (shortest := min(map(len, answers))) < self._shortest / 2:
            return f"an answer stops after {shortest} tokens"
        for stretch in self._stretches(answers):
            for value, least, sign in zip(stretch, self._least, _SIGNS, strict=False):
                if value < least:
                    return f"an answer {sign}"
        return None

    def _stretches(self, answers: Sequence[Answer]) -> Iterator[_Likeness]:
        for answer, own in zip(answers, self._considered, strict=True):
            chosen = [token.chosen for token in answer]
            logprobs = [min(0, token.likeliest[token.chosen]) for token in answer]
            # A request's own untuned answers don't count, or those would always be fully familiar.
            familiar = [self._texts_with[name] > (name in own) for name in chosen]
            for end in range(_STRETCH, len(answer) + 1):
                part = slice(end - _STRETCH, end)
                yield _Likeness(
                    len(set(chosen[part])) / _STRETCH,
                    math.exp(statistics.fmean(logprobs[part])),
                    statistics.fmean(familiar[part]),
                )


def difference(first: Sequence[Answer], second: Sequence[Answer]) -> Difference:
    """Return how far apart two servers' greedy answers to the same requests are.

    Two answers may diverge at a near tie, after which they can't be compared. At that token, the
    worst difference includes how much less likely each server finds the other's token than its own.
    """
    errors, ties = [], [0.0]
    for answers in zip(first, second, strict=True):
        for one, other in zip(*answers, strict=False):
            errors.append(abs(one.likeliest[one.chosen] - other.likeliest[other.chosen]))
            if one.chosen != other.chosen:
                ties += [_shortfall(one, other), _shortfall(other, one)]
                break
        else:
            # The token that ends an answer is listed too, so equal tokens mean an equal length.
            ties += [math.inf] * (len(answers[0]) != len(answers[1]))
    return Difference(max(*errors, *ties), math.hypot(*errors) / math.sqrt(len(errors)))


def _considered(first: Sequence[Answer], second: Sequence[Answer]) -> list[frozenset[str]]:
    """Return the tokens that the untuned server listed for each request.

    Requests that got the same text share one set, since they don't show how much answers vary.
    """
    texts = [tuple(token.chosen for token in answer) for answer in first]
    listed: dict[tuple[str, ...], frozenset[str]] = {}
    for text, one, other in zip(texts, first, second, strict=True):
        names = (token.likeliest for token in (*one, *other))
        listed[text] = listed.get(text, frozenset()).union(*names)
    return [listed[text] for text in texts]


def _shortfall(own: Token, other: Token) -> float:
    # A token that isn't among the likeliest is at most as likely as the last of them.
    last = min(own.likeliest.values()) if len(own.likeliest) >= LIKELIEST else -math.inf
    return own.likeliest[own.chosen] - own.likeliest.get(other.chosen, last)


def _by(amount: float) -> str:
    return "altogether" if math.isinf(amount) else f"by {amount:.2f}"
