"""Run stages for the `all` and `stage` commands."""

import dataclasses
import shlex
from threading import Lock

from msgspec.structs import replace
from packaging.version import Version

from rocmbuild.builds import kept_source
from rocmbuild.builds.store import require_valid_name
from rocmbuild.checks import passed
from rocmbuild.cli.common import Call
from rocmbuild.compile import rust
from rocmbuild.doctor import examination
from rocmbuild.errors import HostError, Lines
from rocmbuild.events import Event, Finished, Note
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.pipeline import changes, run
from rocmbuild.pipeline.request import Request
from rocmbuild.pipeline.run import Result, build, pin
from rocmbuild.sources.requirements import UNKNOWN_VERSION
from rocmbuild.ui import builds, messages, progress
from rocmbuild.ui.builds import show_changes
from rocmbuild.verify import gpu
from rocmbuild.verify.run import ChecksFailed
from rocmbuild.wheelhouse.manifest import SETUP_SCRIPT


def run_stages(
    call: Call, last: str, *, force: bool, name: str | None = None, despite_failure: bool = False
) -> None:
    stages: list[dict[str, object]] = []
    call.answer.update(wheelhouse=None, wheel=None, venv=None, stages=stages, checks=[], changes=[])
    if name is not None:
        require_valid_name(name := name.strip())
        if "venv" not in call.flags:  # The link in the settings is what the user serves from.
            call.settings = replace(call.settings, venv=None)
    current = kept_source.current_record(call.settings)
    request = Request.of(kept_source.with_source_of(current, call.settings), HostView(), name)
    request.workspace.require_plain_path()
    gpu.skipped(request.settings.skip_gpu_test)  # A misspelt name fails now, and not at the end.
    request = dataclasses.replace(pinned(request), force=despite_failure)
    if current:
        call.answer["changes"] = differences = changes.from_build(current, request)
        show_changes(current, differences, kept_source.kept_source(current, request.settings))
    require_fit_host(call, request)
    with progress.watching() as show:
        one_at_a_time = Lock()  # Some stages run in parallel.

        def emit(event: Event) -> None:
            with one_at_a_time:
                if isinstance(event, Finished):
                    seconds = round(event.seconds, 2)
                    stages.append({"name": event.stage, "status": event.status, "seconds": seconds})
                    stages.sort(key=lambda one: run.STAGE_NAMES.index(str(one["name"])))
                show(event)

        result = build(request, emit, last=last, force=force)
    _report(call, request, result)


def pinned(request: Request) -> Request:
    if request.needs_pinning:
        with progress.watching() as show:
            request = pin(request, show)
    if request.is_untested and request.vllm.version != UNKNOWN_VERSION:
        vllm = request.vllm
        messages.show_note(
            Note(f"{_untested(request)} Its source asks for torch {vllm.torch}.", True)
        )
    return request


def _untested(request: Request) -> str:
    return (
        f"vLLM {request.vllm.version} is untested: it is not a release that rocmbuild knows, so"
        " only this build's own checks show that it works."
    )


def require_fit_host(call: Call, request: Request) -> None:
    for note in request.choice.notes:
        messages.show_note(note)
    largest = request.catalogue.largest_compile(request.vllm.version)
    checks = examination.build_checks(request.settings, request.choice, request.view, largest)
    # The notes above already cover the warnings of the `rocm` check.
    messages.show_checks(c for c in checks if c.status == "warn" and c.id != "rocm")
    if failed := [check for check in checks if check.status == "fail"]:
        call.answer["checks"] = checks
        raise HostError(
            f"This machine isn't fit to build: {'; '.join(check.detail for check in failed)}",
            Lines(dict.fromkeys(check.fix for check in failed)),
        )
    for problem in request.choice.problems:
        raise problem
    if any(found.arch in request.archs for found in find_gpus(request.view)):
        serving = examination.serve_checks(request.settings, request.choice, request.view)
        if troubles := [check for check in serving if check.status in ("warn", "fail")]:
            messages.say("These problems don't stop the build, but affect serving here:")
            messages.show_checks(troubles)


def _report(call: Call, request: Request, result: Result) -> None:
    if not result.venv:
        return
    checks, wheel, replaced = result.checks, result.wheel, result.replaced
    call.answer.update(
        venv=result.venv,
        wheel=wheel,
        wheelhouse=wheel and request.settings.out,
        checks=checks,
        build=result.build and builds.build_as_json(result.build),
        replaced=replaced and replaced.record.id,
        untested=request.is_untested,
        without_rust=(
            lacking := [] if request.settings.rust else rust.features(request.vllm.version)
        ),
    )
    builds.show_result(wheel, result.venv, checks, result.build, replaced, request.force)
    if not (passed(checks) or request.force):
        raise _failure(request, result)
    if wheel and result.build and request.settings.bundle:
        script = shlex.quote(str(request.settings.out / SETUP_SCRIPT))
        messages.say("copy the wheelhouse to another machine, and run there:", "Bundle:    ")
        messages.say(f"python{result.build.record.settings['python']} {script}", " " * 11)
    if lacking:
        messages.say(f"{', '.join(lacking)}. --rust builds these.", "Left out:  ")
    if request.is_untested:
        messages.say(_untested(request), "Note:      ")
    newest, release = request.catalogue.newest.version, request.origin.release
    is_older = release and Version(release.version) < Version(newest)
    if is_older and "vllm" not in request.settings.given and not request.locked_build:
        messages.say(f"--vllm latest builds the newest vLLM, {newest} or later.", "Newer:     ")
    if not passed(checks):
        raise _failure(request, result)


def _failure(request: Request, result: Result) -> ChecksFailed:
    build = result.build
    failure = ChecksFailed(result.checks, builds.fate(build, request.force) if build else "")
    failure.stage, failure.log = "verify", request.workspace.log("verify")
    return failure
