"""rocmbuild doctor."""

import contextlib
from pathlib import Path

import click

from rocmbuild.builds import kept_source
from rocmbuild.checks import Check, passed
from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.doctor.bug_report import check_target, save
from rocmbuild.doctor.examination import Examination, examine
from rocmbuild.errors import HostError, UsageError
from rocmbuild.host.saved import Recorder, open_root
from rocmbuild.host.view import HostView
from rocmbuild.ui import messages


# It takes all of a build's flags, so that `doctor` can stand in for `all` in any command line.
@subcommand("doctor", takes=BUILD_SETTINGS)
@click.option(
    "--save", "save_to", type=Path, metavar="DIR", help="Save the host data for a bug report."
)
@click.option("--root", type=Path, metavar="DIR", help="Read a saved host in place of /.")
def command(call: Call, save_to: Path | None, root: Path | None) -> int:
    """Check whether this machine can build and serve vLLM. Changes nothing."""
    view = Recorder(open_root(root) if root else HostView())
    if save_to:
        check_target(save_to)
    settings = call.settings
    if not root:  # A saved host has none of this machine's builds.
        # `all` would ask for --vllm, but the machine can be examined for the default release.
        with contextlib.suppress(UsageError):
            settings = kept_source.with_source_of(kept_source.current_record(settings), settings)
    report = examine(settings, view)
    checks = [*report.build, *report.serve]
    call.answer |= {
        "fit_to_build": report.fit_to_build,
        "fit_to_serve": report.fit_to_serve,
        "stack": {"rocm": report.choice.stack.rocm, "archs": report.choice.archs},
        "gpus": [
            {"arch": gpu.arch, "apu": gpu.is_apu, "render_node": gpu.render_node}
            for gpu in report.gpus
        ],
        "checks": checks,
    }
    _show(report)
    if save_to:
        save(view, save_to)
        messages.say(f"{save_to}. Replay it with --root.", "\nSaved to ")
    return 0 if passed(checks) else HostError.exit_code


def _show(report: Examination) -> None:
    messages.show(label=f"To build for {', '.join(report.choice.archs)}")
    messages.show_checks(report.build, messages.show)
    messages.show(label="To serve")
    messages.show_checks(report.serve, messages.show)
    messages.show()
    _verdict("Fit to build", report.fit_to_build, report.build)
    _verdict("Fit to serve", report.fit_to_serve, report.serve)


def _verdict(question: str, fit: bool, checks: list[Check]) -> None:
    def named(status: str) -> str:
        return ", ".join(check.id for check in checks if check.status == status)

    answer = "yes" if fit else "no"
    if any(check.id == "wsl" for check in checks) and not named("fail"):
        answer, why = "unknown", "WSL2 hides its GPU from these checks"
    elif fit:
        doubts = {"warnings": named("warn"), "not checked": named("skip")}
        why = "; ".join(f"{title}: {ids}" for title, ids in doubts.items() if ids)
    else:
        why = named("fail") or "no usable AMD GPU"
    style = messages.STYLES["ok" if fit else "fail" if named("fail") else "warn"]
    messages.show(f" ({why})" if why else "", f"{question}: {answer}", style)
