"""Look for every signature in a log, and put causes above their symptoms."""

import re
from typing import NamedTuple

from msgspec import Struct

from rocmbuild.diagnose.log import Block, decode, lines_around, printable
from rocmbuild.diagnose.signatures import Clue, Signature, compile_pattern

_WIDTH = 400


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
        self._hits: dict[str, _Hit] = {}

    def feed(self, block: Block) -> None:
        words = block.words()
        for source, pattern in list(self._unseen.items()):
            if pattern.words <= words and (match := pattern.search(block.lowered)):
                self._hits[source] = _hit(block, match)
                del self._unseen[source]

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
