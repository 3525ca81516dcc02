"""One build in a list, as a few lines of text or as JSON."""

from collections.abc import Sequence
from datetime import datetime

from rocmbuild.builds.record import Record
from rocmbuild.builds.store import Build
from rocmbuild.checks import known_faults, passed, verdict_of
from rocmbuild.ui import messages


def facts(record: Record) -> dict[str, object]:
    keys = ("id", "date", "vllm", "commit", "rocm", "torch", "arch", "settings", "checks", "size")
    more: dict[str, object] = {"patches": list(record.patches), "passed": passed(record.checks)}
    more |= {"verdict": verdict_of(record.checks), "faults": known_faults(record.checks)}
    return {key: getattr(record, key) for key in keys} | more


def as_json(build: Build) -> dict[str, object]:
    return facts(build.record) | {
        "name": next(iter(build.names), build.record.id),
        "names": build.names,
        "current": build.current,
        "previous": build.previous,
        "links": build.links,
        "venv": build.venv,
    }


def show(record: Record, names: Sequence[str], notes: Sequence[str], size: str, star: bool) -> None:
    date = datetime.fromisoformat(record.date).astimezone().strftime("%Y-%m-%d %H:%M")
    if (verdict := verdict_of(record.checks)) != "passed":
        notes = [*notes, verdict.replace("-", " ")]
    title = f"{'*' if star else ' '} {'  '.join([record.id, *names])}  "
    messages.show(f"{date}  {size}  {', '.join(notes)}".rstrip(), title)
    own, ours = record.own_patches, len(record.patches) - len(record.own_patches)
    patches = ", ".join([*[f"{ours} of rocmbuild's"] * bool(ours), *own]) or "none"
    for line in (
        f"vLLM {record.release} for {', '.join(record.arch) or 'its own targets'}",
        f"ROCm {record.rocm or 'not recorded'}, torch {record.torch}",
        f"patches: {patches}; checks: {_checks(record)}",
    ):
        messages.show(line, "    ", "")


def _checks(record: Record) -> str:
    if not record.checks:
        return "not recorded"
    parts = [f"{sum(check.status == 'ok' for check in record.checks)} of {len(record.checks)} ok"]
    for status, verb in (("fail", "failed"), ("warn", "warned"), ("skip", "skipped")):
        if named := [check.id for check in record.checks if check.status == status]:
            parts.append(f"{' and '.join(named)} {verb}")
    if left_out := {test for one in record.checks if one.status != "skip" for test in one.skipped}:
        parts.append(f"{len(left_out)} of the GPU tests left out")
    if outdated := [check.id for check in record.checks if check.outdated]:
        parts.append(f"{' and '.join(outdated)} by an earlier rocmbuild's weaker tests")
    faults = ", ".join(known_faults(record.checks))
    return ", ".join(parts) + (f"; known faults: {faults}" if faults else "")
