"""The result of one check of a build or of the host."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

Verdict = Literal["ok", "warn", "fail", "skip"]


class Check(Struct, frozen=True):
    id: str
    status: Verdict
    detail: str
    fix: str = ""


def passed(checks: Iterable[Check]) -> bool:
    return all(check.status != "fail" for check in checks)
