"""The running of stages, which `all` and `stage` share."""

from rocmbuild import doctor
from rocmbuild.checks import Check, passed
from rocmbuild.cli.common import Call
from rocmbuild.engine.cleaning import claim_cache
from rocmbuild.engine.plan import up_to
from rocmbuild.engine.runner import Runner
from rocmbuild.errors import HostError
from rocmbuild.events import Event, Finished, Note
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.stages import flow
from rocmbuild.stages.context import Build
from rocmbuild.stages.outcomes import Environment, Proof, Sealed
from rocmbuild.ui import live, messages, summary
from rocmbuild.verify import gpu
from rocmbuild.verify.ladder import LadderFailed


def run_stages(call: Call, last: str, *, force: bool) -> None:
    stages: list[dict[str, object]] = []
    call.answer.update(wheelhouse=None, wheel=None, venv=None, stages=stages, checks=[])
    build = Build.of(call.settings, HostView())
    build.workspace.require_plain_path()
    gpu.skipped(build.settings.skip_gpu_test)  # A misspelt name fails now, and not after the build.
    _require_fit_host(call, build)
    claim_cache(build.settings.cache_dir)
    with build.workspace.locked() as left, live.watching() as show:
        if left:
            show(Note(f"Ended {left} processes that a killed run had left behind."))

        def emit(event: Event) -> None:
            if isinstance(event, Finished):
                seconds = round(event.seconds, 2)
                stages.append({"name": event.stage, "status": event.status, "seconds": seconds})
            show(event)

        runner = Runner(build.workspace, emit, build.settings.signature)
        try:
            runner.run(up_to(flow.stages_of(build), last), build.outcomes, [last] if force else [])
        except LadderFailed as failure:
            call.answer["checks"] = failure.checks
            raise
    _report(call, build)


def _require_fit_host(call: Call, build: Build) -> None:
    for note in build.choice.notes:
        messages.show_note(note)
    checks = doctor.build_checks(build.settings, build.choice, build.view)
    # The notes above have said all that the `rocm` check warns of.
    messages.show_checks(c for c in checks if c.status == "warn" and c.id != "rocm")
    if failed := [check for check in checks if check.status == "fail"]:
        call.answer["checks"] = checks
        raise HostError(
            f"This machine isn't fit to build: {'; '.join(check.detail for check in failed)}",
            "\n".join(dict.fromkeys(check.fix for check in failed)),
        )
    for problem in build.choice.problems:
        raise problem
    if any(found.arch in build.archs for found in find_gpus(build.view)):
        serving = doctor.serve_checks(build.settings, build.choice, build.view)
        if troubles := [check for check in serving if check.status in ("warn", "fail")]:
            messages.say("These don't stop the build, but matter for serving here:")
            messages.show_checks(troubles)


def _report(call: Call, build: Build) -> None:
    made = build.outcomes
    if Proof not in made:
        return
    checks: tuple[Check, ...] = made[Proof].checks
    venv, wheel = made[Environment].venv, made[Sealed].wheel if Sealed in made else None
    call.answer.update(
        venv=venv, wheel=wheel, wheelhouse=wheel and build.settings.out, checks=checks
    )
    summary.show_result(wheel, venv, checks)
    if not passed(checks):
        failure = LadderFailed(checks, "The build is kept, since the fault is often the driver's.")
        failure.log = build.workspace.log("verify")
        raise failure
