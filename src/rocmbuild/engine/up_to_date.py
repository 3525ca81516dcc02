"""Decide which stages are up to date, which have to run, and why."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from msgspec import Struct

from rocmbuild.engine import records
from rocmbuild.engine.stage import Outcomes, R, Reason, Stage, key_of
from rocmbuild.engine.workspace import Workspace

_UPGRADED = [
    Reason(field, "rocmbuild itself has changed")
    for field in (("rocmbuild",), ("toolchain", "rocmbuild"))
]


class Step(Struct, frozen=True):
    name: str
    action: Literal["run", "skip"]
    reason: str


def up_to(stages: Sequence[Stage[Any, Any]], name: str) -> list[Stage[Any, Any]]:
    """Return the stage `name` and the stages that it depends on, in order."""
    wanted = {name}
    for stage in reversed(stages):
        if stage.name in wanted:
            wanted.update(stage.needs)
    return [stage for stage in stages if stage.name in wanted]


def decide(stage: Stage[Any, R], key: object, workspace: Workspace, force: bool) -> R | str:
    """Return the stage's stored outcome if it is still valid, or else the reason to run."""
    folder = workspace.records(stage.name)
    if force:
        return "--force was given"
    if record := records.read(records.file_for(folder, key)):
        outcome = record.outcome_as(stage.outcome)
        if outcome is None:
            return "its record is damaged"
        return record.damage() or stage.stale(outcome) or outcome
    if not (last := records.latest(folder)):
        return "not built yet"
    changed = list(records.changes(last.inputs, records.plain(key)))
    for reason in (*stage.reasons, *_UPGRADED):
        if any(reason.fits(change.field, change.how) for change in changed):
            return reason.text
    more = f", and {len(changed) - 3} more" if len(changed) > 3 else ""
    return "; ".join(change.text for change in changed[:3]) + more or "its record is gone"


def steps_for(
    stages: Sequence[Stage[Any, Any]],
    outcomes: Outcomes,
    workspace: Workspace,
    force: Collection[str] = (),
    keys: dict[str, object] | None = None,
) -> list[Step]:
    """Return whether each stage would run or be skipped, and why. Writes nothing.

    A stage that depends on a stage that will run can't know its inputs yet. The cache keys of the
    other stages are added to `keys`.
    """
    keys = {} if keys is None else keys
    steps: dict[str, Step] = {}
    for stage in stages:
        waits = [name for name in stage.needs if steps[name].action == "run"]
        if reason := stage.off():
            steps[stage.name] = Step(stage.name, "skip", reason)
        elif waits:
            new = not records.latest(workspace.records(stage.name))
            reason = "not built yet" if new else f"only if the result of {waits[-1]} changes"
            steps[stage.name] = Step(stage.name, "run", reason)
        else:
            keys[stage.name] = key_of(stage.inputs())
            verdict = decide(stage, keys[stage.name], workspace, stage.name in force)
            if isinstance(verdict, str):
                steps[stage.name] = Step(stage.name, "run", verdict)
            else:
                outcomes.add(verdict)
                steps[stage.name] = Step(stage.name, "skip", "up to date")
    return list(steps.values())
