"""`rocmbuild verify`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path

import click

from rocmbuild.checks import Check, passed
from rocmbuild.cli import choosing
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import CheckError
from rocmbuild.host.view import HostView
from rocmbuild.process import Task
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choose import require_known_targets
from rocmbuild.ui import summary
from rocmbuild.verify import ladder
from rocmbuild.wheelhouse.environment import WHEEL_LINK


@subcommand("verify", ("venv", "arch", "check-model", "skip-gpu-test", "work-dir", "cache-dir"))
@click.option(
    "--check",
    "--rung",
    "only",
    type=click.Choice(ladder.NAMES),
    multiple=True,
    help="Run only this check.",
)
@choosing.build_option
def command(call: Call, only: Sequence[str], build: str | None) -> None:
    """Check that a build works: its wheel, libraries, model and GPU kernels.

    Checks the current build, another --build, or any --venv.

    \b
    Examples:
      rocmbuild verify
      rocmbuild verify --venv ~/vllm-env --check-model Qwen3ForCausalLM
    """
    call.answer["checks"] = []
    venv = choosing.environment(call, build)
    checks, log = climb(call, venv, only)
    summary.show_proof(checks)
    require_passed(checks, log)


def climb(call: Call, venv: Path, only: Sequence[str] = ()) -> tuple[list[Check], Path]:
    """Run the checks, and return their results and log. The log is kept only if a check failed."""
    settings, known = call.settings, catalogue.load(call.settings)
    require_known_targets(settings.arch, known)
    wheel = venv / WHEEL_LINK
    with tempfile.NamedTemporaryFile(
        "w", prefix="rocmbuild-verify-", suffix=".log", delete=False
    ) as file:
        log = Path(file.name)
    keep = False
    try:
        with log.open("w") as stream:
            checks = ladder.climb(
                Task(stream),
                venv,
                known,
                HostView(),
                settings,
                archs=settings.arch if "arch" in settings.given else (),
                wheel_file=wheel.resolve() if wheel.exists() else None,
                only=only,
            )
        keep = not passed(checks)
    finally:
        if not keep:
            log.unlink()
    call.answer.update(venv=venv, checks=checks)
    return checks, log


def require_passed(checks: Sequence[Check], log: Path | None) -> None:
    if not passed(checks):
        failed = [check for check in checks if check.status == "fail"]
        error = CheckError(f"Failed: {', '.join(check.id for check in failed)}.", failed[0].fix)
        error.log = log
        raise error
