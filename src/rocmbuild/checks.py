"""The result of one check of a build or of the host, and the verdict that a build's checks give."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct, field

Verdict = Literal["ok", "warn", "fail", "skip"]
BuildVerdict = Literal["passed", "partly-checked", "unchecked", "known-faults", "failed"]


class Check(Struct, frozen=True, omit_defaults=True):
    id: str
    status: Verdict
    detail: str
    fix: str = field(default_factory=str)  # Unlike a plain default, this is always written.
    failed: tuple[str, ...] = ()
    """The kernel tests or the models that gave wrong results. Empty for any other failure."""
    faults: dict[str, str] = {}
    """The known faults that were found and tolerated, each with the test that showed it."""
    models: tuple[str, ...] = ()
    """The architectures that the check was asked about."""
    skipped: tuple[str, ...] = ()
    """The check's tests that --skip-gpu-test left out."""
    hosts: tuple[str, ...] = ()
    """Each GPU, with its driver and firmware, on which the check gave this result."""
    lacked_memory: bool = False
    outdated: bool = False
    """Whether the result is from an earlier rocmbuild, whose check found fewer faults."""


def passed(checks: Iterable[Check]) -> bool:
    return all(check.status != "fail" for check in checks)


def failures(checks: Iterable[Check]) -> str:
    """Return the names of the failed checks, as text."""
    return ", ".join(check.id for check in checks if check.status == "fail")


def known_faults(checks: Iterable[Check]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for check in checks for name in check.faults))


def verdict_of(checks: Iterable[Check]) -> BuildVerdict:
    listed = list(checks)
    if not passed(listed):
        return "failed"
    if known_faults(listed):
        return "known-faults"
    if not listed or any(check.status == "skip" for check in listed):
        return "unchecked"
    return "partly-checked" if any(one.skipped or one.outdated for one in listed) else "passed"
