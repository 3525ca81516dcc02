"""Which answers tune takes for sound, on a stand-in model with seeded noise and faults."""

import functools

import pytest

from rocmbuild.errors import CheckError
from rocmbuild.tuning.comparison import Baseline
from rocmbuild.tuning.results import Token
from tests.serving import standin_model


@functools.cache
def start(noise, seed, fault=None, prompts="abcdef"):
    """Return one server's answers to six requests."""
    answers = (standin_model.answer(text, 256, noise, f"{seed}{text}", fault) for text in prompts)
    return [tuple(Token(next(iter(listed)), listed) for listed in answer) for answer in answers]


@functools.cache
def reference(noise):
    return Baseline(start(noise, 0), start(noise, 1))


@pytest.mark.parametrize(("untuned", "candidate"), [(0, 0.05), (0.05, 0.08), (0.25, 0.3)])
def test_a_sound_candidate_is_kept_although_its_answers_part_at_near_ties(untuned, candidate):
    def texts(answers):
        return [[token.chosen for token in answer] for answer in answers]

    for seed in range(2, 8):
        assert texts(start(candidate, seed)) != texts(start(untuned, 0))
        assert reference(untuned).fault_in(start(candidate, seed)) is None


def test_the_limit_follows_the_noise():
    assert "answers differ" in reference(0).fault_in(start(0.3, 2))
    assert "on average" in reference(0).fault_in(start(0, 2, "is slightly off"))
    assert Baseline(start(0, 0), start(0, 1), 0.4).fault_in(start(0, 2, "is slightly off")) is None


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("is wrong", "answers differ"),
        ("loops at length", "repeats itself"),
        ("is unsure at length", "unsure"),
        ("is foreign at length", "don't belong"),
        ("stops short", "stops after 60"),
    ],
)
def test_one_spoilt_answer_shows_even_after_the_answers_have_parted(fault, said):
    answers = [*start(0.25, 2)[:-1], *start(0.25, 2, fault, "f")]
    assert said in reference(0.25).fault_in(answers)


def test_untuned_answers_that_are_all_one_text_dont_make_other_texts_foreign():
    same = start(0, 0, prompts="aaaaaa")
    assert Baseline(same, same).fault_in(start(0.05, 2, prompts="aaaaaa")) is None


def test_untuned_starts_that_disagree_give_no_limit():
    with pytest.raises(CheckError, match="Two starts"):
        Baseline(start(0, 0), start(0, 1, "is wrong"))
