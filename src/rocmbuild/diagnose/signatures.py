"""Load the signatures of known failures. The user's signatures override the built-in ones."""

import re
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from rocmbuild.diagnose.patterns import compile_pattern
from rocmbuild.errors import UsageError
from rocmbuild.settings import Tables
from rocmbuild.shipped import tables

Text = Annotated[str, Meta(min_length=1)]


class Clue(Struct, frozen=True, forbid_unknown_fields=True):
    """A pattern that counts only in some logs, or only as weak evidence."""

    match: str
    needs: tuple[str, ...] = ()
    """Patterns of which at least one has to match the log too."""
    unless: tuple[str, ...] = ()
    """Patterns that must not match the log."""
    weak: bool = False


class Signature(Struct, frozen=True, forbid_unknown_fields=True):
    kind: Text
    cause: Text
    fix: Text
    patterns: Annotated[tuple[str | Clue, ...], Meta(min_length=1)]
    symptoms: tuple[str, ...] = ()
    """Patterns that other faults print too. Short for weak clues."""
    leads_to: tuple[str, ...] = msgspec.field(default=(), name="leads-to")
    """Kinds that rank below this one, wherever in the log they are."""
    example: str = ""
    handling: Literal["prevent", "detect", "explain"] = "explain"
    guard: str = ""
    """How rocmbuild prevents or detects this failure."""

    def clues(self) -> list[Clue]:
        return [
            *(Clue(entry) if isinstance(entry, str) else entry for entry in self.patterns),
            *(Clue(symptom, weak=True) for symptom in self.symptoms),
        ]

    def sources(self) -> list[str]:
        """Return every regular expression in this signature."""
        return [source for c in self.clues() for source in (c.match, *c.needs, *c.unless)]


def load(extra: Tables = ()) -> list[Signature]:
    """Return the user's signatures, then the built-in signatures of all other kinds."""
    own = [_checked(table, number) for number, table in enumerate(extra, 1)]
    built_in = msgspec.convert(tables("signatures", "signature"), list[Signature])
    taken = {signature.kind for signature in own}
    return own + [signature for signature in built_in if signature.kind not in taken]


def _checked(table: dict[str, object], number: int) -> Signature:
    wrong = f"[[signature]] {table.get('kind') or number} in the settings file is wrong"
    fix = "docs/troubleshooting.md lists the fields and the rules for patterns."
    try:
        signature = msgspec.convert(table, Signature)
    except msgspec.ValidationError as error:
        raise UsageError(f"{wrong}: {error}.", fix) from None
    for source in signature.sources():
        try:
            re.compile(source)  # So that an error's position is in the text as it was written.
            compile_pattern(source)
        except (re.error, OverflowError) as error:
            raise UsageError(
                f"{wrong}: the pattern '{source}' is not valid: {error}.", fix
            ) from None
    return signature
