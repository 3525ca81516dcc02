"""`rocmbuild verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from rocmbuild.builds import verdict
from rocmbuild.checks import Check, failures, passed, verdict_of
from rocmbuild.cli import choosing
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import CheckError
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import require_known_targets
from rocmbuild.ui import builds
from rocmbuild.ui.messages import show, show_note
from rocmbuild.verify import run


@subcommand("verify", ("venv", "arch", "check-model", "skip-gpu-test", "work-dir", "cache-dir"))
@click.option(
    "--check",
    "--rung",
    "only",
    type=click.Choice(run.NAMES),
    multiple=True,
    help="Run only this check.",
)
@choosing.build_option
def command(call: Call, only: Sequence[str], build: str | None) -> None:
    """Check that a build works: its wheel, libraries, model and GPU kernels.

    Checks the current build, another --build, or any --venv, and records the results. serve
    refuses a build that failed, until the tests that failed have passed.

    \b
    Examples:
      rocmbuild verify
      rocmbuild verify --venv ~/vllm-env --check-model Qwen3ForCausalLM
    """
    call.answer["checks"] = []
    settings, view, venv = call.settings, HostView(), choosing.environment(call, build)
    require_known_targets(settings.arch, catalogue.load_catalogue(settings))
    archs, record = settings.arch if "arch" in settings.given else (), verdict.record_of(venv)
    checks, log = verdict.run(venv, record, settings, view, archs=archs, only=only)
    call.answer.update(venv=venv, checks=checks)
    builds.show_build_checks(checks, show)
    if verdict.is_about(record, archs, view):
        stored = remember(venv, checks)
    else:
        stored = verdict.stored(venv)
        show_note(Note("These results aren't recorded, because --arch names another GPU."))
    call.answer["verdict"] = verdict_of(stored)
    if passed(checks) and not passed(stored):
        tests = ", ".join(test for check in stored for test in check.failed or ()) or "those checks"
        text = f"The build is still failed, from an earlier run of: {failures(stored)}."
        show_note(Note(f"{text} To clear that, verify has to pass {tests}.", warning=True))
    fate = "The build is recorded as failed, and serve refuses it."
    require_passed(checks, log, "" if passed(stored) else fate)


def remember(venv: Path, checks: Sequence[Check]) -> tuple[Check, ...]:
    """Store the results, or warn if there is no place for them. Return the build's checks."""
    verdict.tell_wheelhouses(venv, checks, show_note)
    try:
        return verdict.remember(venv, checks)
    except OSError as error:
        show_note(Note(f"The results can't be recorded: {error}.", warning=True))
        return verdict.with_found(venv, checks)


def require_passed(checks: Sequence[Check], log: Path | None, consequence: str = "") -> None:
    if not passed(checks):
        fix = next(check.fix for check in checks if check.status == "fail")
        error = CheckError(f"Failed: {failures(checks)}. {consequence}".strip(), fix)
        error.log = log
        raise error
