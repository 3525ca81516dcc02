"""Store `tune`'s measurements and choices, in one file for each GPU, build and model."""

import statistics
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rocmbuild import credentials, files, stored
from rocmbuild.models.recipes import Candidate
from rocmbuild.serving.setup import Setup, installed

FORMAT = 1
LIKELIEST = 10
"""The number of likeliest tokens that a server lists at each place in an answer."""


class Load(Struct, frozen=True):
    input_len: int
    output_len: int
    concurrency: int
    repeats: int


class Token(Struct, frozen=True):
    """One token of a greedy answer, and the log-probabilities of the likeliest tokens there."""

    chosen: str
    likeliest: dict[str, float]


Answer = tuple[Token, ...]


class Measurement(Struct, frozen=True):
    """The measurements from one start of a server."""

    speeds: tuple[float, ...] = ()
    """Output tokens a second, in each repeat."""
    answers: tuple[Answer, ...] = ()
    failure: str | None = None


class Row(Struct, frozen=True):
    """One line of the table that `tune` shows."""

    name: str
    speeds: tuple[float, ...]
    verdict: str
    won: bool = False

    @property
    def median(self) -> float:
        return statistics.median(self.speeds) if self.speeds else 0


class Choice(Struct, frozen=True):
    date: str
    winners: tuple[Candidate, ...]
    rows: tuple[Row, ...]


class Results(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    model: str
    gpu: str | None
    vllm: str | None
    torch: str | None
    choice: Choice | None = None
    """The choice of the last finished run. It stays in use while a later run is under way."""
    measured: dict[str, Measurement] = {}
    """Measurements by a hash of the server's settings and the load, so that a run can resume.

    Their answers can take megabytes, and `serve` doesn't need them, so `Store` keeps those apart.
    """


class _Answers(Struct, frozen=True):
    format: int
    answers: tuple[Answer, ...]


class Store:
    """The stored results for one GPU, build and model. Each change is written at once."""

    def __init__(self, work: Path, setup: Setup) -> None:
        self._file, self._results = file_for(work, setup), read(work, setup)
        self._folder = self._file.with_suffix(".answers")

    def measurement(self, key: str) -> Measurement | None:
        """Return an earlier measurement, or None if there is none or its answers are lost."""
        found = self._results.measured.get(key)
        if not found or found.failure:
            return found
        kept = stored.recall(self._folder / f"{key}.json", _Answers, FORMAT)
        return replace(found, answers=kept.answers) if kept else None

    def add(self, key: str, found: Measurement) -> None:
        files.write(self._folder / f"{key}.json", files.to_json(_Answers(FORMAT, found.answers)))
        self._save(measured=self._results.measured | {key: replace(found, answers=())})

    def forget_measurements(self) -> None:
        self._save(measured={})
        files.remove(self._folder)

    def choose(self, choice: Choice) -> None:
        self._save(choice=choice)

    def _save(self, **changes: object) -> None:
        self._results = replace(self._results, **changes)
        files.write_json(self._file, credentials.masked(msgspec.to_builtins(self._results)))


def file_for(work: Path, setup: Setup) -> Path:
    return work / "tuning" / f"{files.digest(_subject(setup))}.json"


def read(work: Path, setup: Setup) -> Results:
    """Return the stored results, or empty ones."""
    if not (file := file_for(work, setup)).exists():
        model, gpu, vllm, torch = _subject(setup)
        return Results(model=model, gpu=gpu, vllm=vllm, torch=torch)
    found = stored.read(file, Results, FORMAT, fix="Delete it, and tune again.")
    if not found.choice:
        return found
    # A winner's secrets aren't stored, so they come from the recipe again.
    secret = {one.name: one for one in setup.recipe.candidate}
    winners = tuple(
        secret.get(one.name) if credentials.STARS in str(one) else one
        for one in found.choice.winners
    )
    return replace(found, choice=replace(found.choice, winners=tuple(filter(None, winners))))


def _subject(setup: Setup) -> tuple[str, str | None, str | None, str | None]:
    """Return the model, GPU, vLLM version and torch version that identify a results file.

    The version of a rocmbuild vLLM wheel ends in a hash of the build's inputs and compiled files.
    """
    versions = installed(setup.venv, "vllm"), installed(setup.venv, "torch")
    return setup.recipe.model, setup.device.arch, *versions
