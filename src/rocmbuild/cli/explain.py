"""rocmbuild explain LOG"""

import os
import sys

import click
import msgspec

from rocmbuild import diagnose, files
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import UsageError
from rocmbuild.ui.messages import STYLES, show


@subcommand("explain")
@click.argument("log")
def command(call: Call, log: str) -> None:
    """Find the cause and the fix in a failed build or server log.

    LOG is a file, or - for standard input. The likeliest root cause comes first.
    """
    report = _examine(log)
    call.answer.update(msgspec.structs.asdict(report))
    for place, finding in enumerate(report.findings):
        if place:
            show()
        show(finding.kind, "also found: " if place else "likely cause: ", STYLES["fail"])
        show(finding.line, f"  line {finding.line_number}: ", "dim")
        show(finding.cause, "  why: ")
        show(finding.fix, "  fix: ")
    if not report.findings:
        show("No failure that rocmbuild knows is in this log.")
        if report.first_error:
            show("The log's first error:")
        for line in report.first_error.splitlines():
            show(line, "  | ", "dim")
        if raised := report.exception:
            if raised.text not in report.first_error:
                show(raised.text, "The innermost exception: ")
            where = (
                raised.component and f"by {raised.component}",
                raised.place and f"at {raised.place}",
            )
            if any(where):
                show(f"It was raised {' '.join(filter(None, where))}.")
    for hint in report.hints:
        show()
        show(f"{hint.kind}, by line {hint.line_number}: {hint.line}", "perhaps related: ")


def _examine(log: str) -> diagnose.Diagnosis:
    if log == "-":
        return diagnose.examine(sys.stdin.buffer, "Standard input")
    try:
        with files.expand(log).open("rb") as stream:
            diagnose.require_size(log, os.fstat(stream.fileno()).st_size)
            return diagnose.examine(stream, log)
    except OSError as error:
        raise UsageError(
            f"Can't read the log {log}: {error.strerror}.",
            "Give the path of a log file, or - for standard input.",
        ) from None
