"""Run the stages in order, record the build, and make it current or give it its name."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.builds import environment, kept_source, migrate, verdict
from rocmbuild.builds.record import LOGS, BuildRecord, Value, read_record, write_record
from rocmbuild.builds.store import Build, BuildStore
from rocmbuild.checks import Check, passed, standing_checks, updated_checks
from rocmbuild.credentials import redact, storable
from rocmbuild.engine.runner import Runner, up_to
from rocmbuild.engine.stage import Outcomes
from rocmbuild.engine.workspace import claim_cache
from rocmbuild.events import Listener, Note
from rocmbuild.pipeline.outcomes import CheckResults, Environment, Published
from rocmbuild.pipeline.request import BuildStage, Request
from rocmbuild.pipeline.stages.amdsmi import Amdsmi
from rocmbuild.pipeline.stages.canary import Canary
from rocmbuild.pipeline.stages.flash_attn import FlashAttn
from rocmbuild.pipeline.stages.install import Install
from rocmbuild.pipeline.stages.resolve import Resolve
from rocmbuild.pipeline.stages.source import Source
from rocmbuild.pipeline.stages.torch import Torch
from rocmbuild.pipeline.stages.triton import Triton
from rocmbuild.pipeline.stages.venv import Venv
from rocmbuild.pipeline.stages.verify import Verify
from rocmbuild.pipeline.stages.vllm import Vllm
from rocmbuild.pipeline.stages.wheelhouse import Publish
from rocmbuild.settings import options
from rocmbuild.verify.run import ChecksFailed

STAGES = (
    *(Source, Resolve, Venv, Torch, Triton, Amdsmi),
    *(Canary, FlashAttn, Vllm, Install, Verify, Publish),
)
STAGE_NAMES = tuple(stage.name for stage in STAGES)


def stages_of(request: Request, made: Outcomes) -> list[BuildStage[Any, Any]]:
    return [stage(request, made) for stage in STAGES]


_FOR_ONE_RUN = ("upgrade", "upgrade-source", "offline", "jobs", "keep-vllm")


@dataclass(frozen=True)
class Result:
    """The results of the stages. A run that stops at an early stage leaves some fields empty."""

    venv: Path | None = None
    checks: tuple[Check, ...] = ()
    wheel: Path | None = None
    build: Build | None = None
    replaced: Build | None = None
    """The build that was current before."""


def pin(request: Request, emit: Listener) -> Request:
    """Fetch what --vllm and --patch name. Only then are the source's torch and stack known."""
    if not request.needs_pinning:
        return request
    with (
        holding(request, emit) as runner,
        request.workspace.scratch("pin") as scratch,
        runner.logged("source", keep_last=True) as task,
    ):
        return request.pinned(task, scratch)


def build(
    request: Request, emit: Listener, *, last: str = STAGE_NAMES[-1], force: bool = False
) -> Result:
    """Run the stage `last` and its dependencies. With `force`, always rerun `last`.

    A build that fails a check is kept and returned. The result's `checks` show the failure.
    """
    settings, made = request.settings, Outcomes()
    if settings.venv and last == STAGE_NAMES[-1]:
        environment.require_free_for_link(settings.venv)
    request = pin(request, emit)
    if settings.upgrade_source and not request.is_pinned:
        emit(Note("--upgrade-source has no effect: --vllm is not a git ref.", warning=True))
    with holding(request, emit) as runner:
        stages = up_to(stages_of(request, made), last)
        try:
            runner.run(stages, made, request.context, [last] if force else [])
        except ChecksFailed as failure:  # Such a build isn't published.
            made.add(CheckResults(summary="", checks=tuple(failure.checks)))
        if CheckResults not in made:
            return Result()
        if last == STAGE_NAMES[-1]:
            result = _finish(request, made, [stage.name for stage in stages if not stage.off()])
            if not passed(result.checks):  # An earlier run may have published the build.
                verdict.tell_wheelhouses(made[Environment].venv, result.checks, emit)
            return result
        venv, checks = made[Environment].venv, made[CheckResults].checks
        if request.tolerated is None and verdict.record_of(venv):
            verdict.remember(venv, checks)
            verdict.tell_wheelhouses(venv, checks, emit)
    return Result(venv, checks)


@contextlib.contextmanager
def holding(request: Request, emit: Listener) -> Iterator[Runner]:
    """Lock the work folder, and yield a runner for it."""
    workspace = request.workspace
    claim_cache(request.settings.cache_dir)
    with workspace.locked() as left:
        if left:
            emit(Note(f"Stopped {left} processes that a killed run had left behind."))
        migrate.bring_up_to_date(workspace)
        yield Runner(workspace, emit)


def _finish(request: Request, made: Outcomes, stages: list[str]) -> Result:
    store, venv = BuildStore(request.workspace), made[Environment].venv
    if Published in made:
        manifest, wheel = made[Published].manifest, made[Published].wheel
    else:
        manifest, wheel = Publish(request, made).inputs().manifest.value, None
        stages = [stage for stage in stages if stage not in ("verify", "wheelhouse")]
        files.copy(request.workspace.log("verify"), venv / LOGS / "verify.log")
    before = verdict.stored(venv)
    if wheel and (venv / environment.WHEEL_LINK).resolve() != wheel.resolve():
        files.point(venv / environment.WHEEL_LINK, wheel)
    for stage in stages:
        log = (request.workspace.records(stage) / "latest").resolve().with_suffix(".log")
        copy = venv / LOGS / f"{stage}.log"
        if log.exists() and files.stamp(copy) != files.stamp(log):
            copy.parent.mkdir(exist_ok=True)
            copy.unlink(missing_ok=True)
            files.link_or_copy(log, copy)
    record, checks = (
        BuildRecord.of_manifest(manifest),
        standing_checks(before, made[CheckResults].checks),
    )
    record = replace(
        record, settings=record.settings | _as_typed(request, record), flags=_flags(request)
    )
    is_accepted, replaced = passed(checks) or request.force, None
    if not is_accepted:  # The flags of a run that failed don't replace those that made the build.
        record = read_record(venv) or record
    write_record(venv, replace(record, checks=updated_checks(before, checks)))
    with store.switching():
        if is_accepted and request.settings.venv:
            store.link(venv, request.settings.venv)
        if request.name:
            store.give_name(venv, request.name, failed=not is_accepted)
        elif is_accepted:
            replaced = store.make_current(venv)
    return Result(venv, checks, wheel, store.at(venv), replaced)


def _as_typed(request: Request, record: BuildRecord) -> dict[str, Value]:
    """Return the settings that a wheelhouse leaves out or pins, as the user gave them."""
    settings = request.settings
    return {
        "vllm": kept_source.name_to_record(record, settings),
        "torch": settings.torch,
        "triton-git": settings.triton_git and storable(settings.triton_git),
        "editable": settings.editable,
        "rust": settings.rust,
        "without": list(settings.without),
        "only-for": [model.name for model in request.only_for],
        "attention-for": [model.name for model in request.attention_for],
        "exclude-newer": settings.exclude_newer,
        "lock": str(settings.lock) if settings.lock else None,
    }


def _flags(request: Request) -> tuple[str, ...]:
    """Return the source and the given settings as flags, except any that contains a secret."""
    words = ["--name", request.name] if request.name else []
    given = {*request.settings.given}
    if not request.locked_build:  # Without these, the source would be the current build's.
        given |= {"vllm", "editable"} if request.settings.editable else {"vllm"}
    for option in options():
        value = getattr(request.settings, option.attribute)
        if option.name not in given or option.name in _FOR_ONE_RUN:
            continue
        if option.kind == "flag":
            words.append(f"--{option.name}" if value else f"--no-{option.name}")
            continue
        texts = [str(one) for one in (value if option.kind == "list" else [value])]
        if all(redact(text) == text for text in texts):
            words += [word for text in texts for word in (f"--{option.name}", text)]
    return tuple(words)
