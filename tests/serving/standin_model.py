"""A stand-in for a language model, whose next token depends on the prompt and all tokens so far."""

import math
import random

_WORDS = 3000
_FROM = 200
"""The first token of an answer that the faults "at length" spoil."""


def answer(prompt, length, noise=0.0, seed=None, fault=None):
    """Return a greedy answer: for each token, the ten likeliest with their log-probabilities.

    `noise` is the standard deviation of the rounding error in each logit.
    """
    rounding, tokens, past = random.Random(seed), [], prompt
    for place in range(length):
        pick = random.Random(past)
        # As in real text, a few words are very common.
        words = {f"w{int(_WORDS ** pick.random())}": None for _ in range(24)}
        logits, level = {}, 0
        for word in list(words)[:10]:
            logits[word], level = level + rounding.gauss(0, noise), level - pick.expovariate(0.8)
        total = math.log(sum(map(math.exp, logits.values())))
        listed = {word: logit - total for word, logit in logits.items()}
        if fault == "is wrong" or (fault == "is foreign at length" and place >= _FROM):
            listed = {f"x{rounding.randrange(10**5)}": value for value in listed.values()}
        elif fault == "loops at length" and place >= _FROM:
            listed = {f"w{place % 3 + 1}": -0.01}
        elif fault == "is unsure at length" and place >= _FROM:
            listed = {word: value / 10 - 6 for word, value in listed.items()}
        elif fault == "is slightly off":
            listed = {word: value - 0.3 for word, value in listed.items()}
        elif fault == "stops short" and place >= 60:
            break
        tokens.append(dict(sorted(listed.items(), key=lambda item: -item[1])))
        past = f"{pick.random()}{next(iter(tokens[-1]))}"
    return tokens
