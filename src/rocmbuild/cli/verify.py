"""`rocmbuild verify`."""

from collections.abc import Sequence

import click

from rocmbuild.builds import verdict
from rocmbuild.checks import failures, passed, verdict_of
from rocmbuild.cli.common import Call, build_option, subcommand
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
@build_option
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
    settings, view, venv = call.settings, HostView(), call.environment(build)
    require_known_targets(settings.arch, catalogue.load_catalogue(settings))
    archs, record = settings.arch if "arch" in settings.given else (), verdict.record_of(venv)
    checks, log = verdict.run(venv, record, settings, view, archs=archs, only=only)
    call.answer.update(venv=venv, checks=checks)
    builds.show_build_checks(checks, show)
    if verdict.is_about(record, archs, view):
        stored = verdict.record_results(venv, checks, show_note)
    else:
        stored = verdict.stored(venv)
        show_note(Note("These results aren't recorded, because --arch names another GPU."))
    call.answer["verdict"] = verdict_of(stored)
    if passed(checks) and not passed(stored):
        tests = ", ".join(test for check in stored for test in check.failed or ()) or "those checks"
        text = f"The build is still failed, from an earlier run of: {failures(stored)}."
        show_note(Note(f"{text} To clear that, verify has to pass {tests}.", warning=True))
    fate = "The build is recorded as failed, and serve refuses it."
    verdict.require_passed(checks, log, "" if passed(stored) else fate)
