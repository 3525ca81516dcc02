"""Look for every signature in a log, and put causes above their symptoms."""

import re
from typing import NamedTuple

from msgspec import Struct

from rocmbuild.diagnose.log import Block, Vocabulary, decode, lines_around, printable
from rocmbuild.diagnose.signatures import Clue, Signature, compile_pattern

_WIDTH = 400
# Running this many patterns costs no more than finding out whether they need to run.
_FEW_PATTERNS = 6
_MOST_SHAPES = 200_000


class Finding(Struct, frozen=True):
    kind: str
    line: str
    line_number: int
    cause: str
    fix: str
    weak: bool = False
    """Whether other faults, or none, can print the same line."""


class _Hit(NamedTuple):
    line_number: int
    line: str


class _Suspect(NamedTuple):
    weak: bool
    hit: _Hit
    signature: Signature


class SignatureSearch:
    """A search of one log. It keeps only each pattern's first match, so memory stays bounded."""

    def __init__(self, signatures: list[Signature]) -> None:
        self._signatures = signatures
        self._unseen = {
            source: compile_pattern(source) for entry in signatures for source in entry.sources()
        }
        self._vocabulary = Vocabulary(
            word for p in self._unseen.values() for words in p.wordings for word in words
        )
        self._hits: dict[str, _Hit] = {}
        self._searched: set[int] = set()

    def feed(self, block: Block) -> None:
        words = block.words(self._vocabulary)
        possible = {source: p for source, p in self._unseen.items() if p.may_match(words)}
        if len(possible) > _FEW_PATTERNS and self._is_more_of_the_same(block):
            possible = {source: p for source, p in possible.items() if p.reads_numbers}
        for source, pattern in possible.items():
            if match := pattern.search(block.lowered):
                self._hits[source] = _hit(block, match)
                del self._unseen[source]

    def _is_more_of_the_same(self, block: Block) -> bool:
        """Return whether all the block's lines were searched before, as in a warning flood."""
        shapes = block.shapes()
        if shapes <= self._searched:
            return True
        if len(self._searched) > _MOST_SHAPES:
            self._searched.clear()
        self._searched |= shapes
        return False

    def findings(self) -> list[Finding]:
        best: dict[str, _Suspect] = {}
        suspects = [
            _Suspect(clue.weak, self._hits[clue.match], signature)
            for signature in self._signatures
            for clue in signature.clues()
            if self._holds(clue)
        ]
        # What goes wrong first is usually why the rest does.
        for suspect in sorted(suspects, key=lambda s: (s.weak, s.hit.line_number)):
            best.setdefault(suspect.signature.kind, suspect)
        return [
            Finding(signature.kind, hit.line, hit.line_number, signature.cause, signature.fix, weak)
            for weak, hit, signature in _causes_first(list(best.values()))
        ]

    def _holds(self, clue: Clue) -> bool:
        seen = self._hits.keys()
        needs_met = not clue.needs or not seen.isdisjoint(clue.needs)
        return clue.match in seen and needs_met and seen.isdisjoint(clue.unless)


def _causes_first(waiting: list[_Suspect]) -> list[_Suspect]:
    """Rank each cause above its effects. A weak match never overtakes a strong match."""
    ranked: list[_Suspect] = []
    for suspect in waiting:
        effects = (
            place
            for place, other in enumerate(ranked)
            if other.signature.kind in suspect.signature.leads_to and other.weak >= suspect.weak
        )
        ranked.insert(next(effects, len(ranked)), suspect)
    return ranked


def _hit(block: Block, match: re.Match[bytes]) -> _Hit:
    def unwrapped(start: int, end: int) -> str:
        return " ".join(decode(block.said[start:end]).replace("│", " ").split())

    line = unwrapped(*lines_around(block.said, *match.span()))
    return _Hit(
        block.first_line + block.said.count(b"\n", 1, match.start()),
        printable(line, _WIDTH, around=unwrapped(*match.span())[:30]),
    )
