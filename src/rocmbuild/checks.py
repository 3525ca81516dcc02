"""The result of one check of a build or of the host."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

Verdict = Literal["ok", "warn", "fail", "skip"]


class Check(Struct, frozen=True, omit_defaults=True):
    id: str
    status: Verdict
    detail: str
    fix: str = field(default_factory=str)  # Unlike a plain default, this is always written.
    failed: tuple[str, ...] = ()
    """The kernel tests or the models that failed. Empty if the check failed as a whole."""
    faults: tuple[str, ...] = ()
    """The known faults that were found and tolerated."""


def passed(checks: Iterable[Check]) -> bool:
    return all(check.status != "fail" for check in checks)
