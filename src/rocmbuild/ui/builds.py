"""The final summary of a build or install: what was made, how to use it, and what was checked."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rocmbuild.builds.store import Build
from rocmbuild.checks import Check, passed
from rocmbuild.engine.workspace import Workspace
from rocmbuild.ui.messages import Printer, say, show_checks
from rocmbuild.words import ShellCommand


def show_proof(checks: Sequence[Check], out: Printer = say) -> None:
    for title, group in (
        ("Proven:", [c for c in checks if c.status == "ok"]),
        ("Warnings:", [c for c in checks if c.status == "warn" and not c.faults]),
        ("Known faults:", [c for c in checks if c.status == "warn" and c.faults]),
        ("Not proven:", [c for c in checks if c.status in ("fail", "skip")]),
    ):
        if group:
            out(label=title)
            show_checks(group, out)


def show_result(
    wheel: Path | None,
    venv: Path,
    checks: Sequence[Check],
    build: Build | None,
    replaced: Build | None,
    forced: bool = False,
) -> None:
    say()
    show_proof(checks)
    say()
    if build:
        say(f"{build.title}, with vLLM {build.record.release}", "Build:     ")
    if wheel:
        say(str(wheel), "Wheel:     ")
    if not (passed(checks) or forced):
        return
    # `clean` deletes an environment once no link leads to it, so show a link's path.
    lasting = _link_to(build) if build else venv
    say(ShellCommand(f"source {shlex.quote(str(lasting / 'bin/activate'))}"), "Activate:  ")
    if build and build.names and not build.current:
        say(ShellCommand(f"rocmbuild use {build.names[0]}"), "Switch:    ")
    if build:
        show_replaced(build, replaced)


def fate(build: Build, forced: bool) -> str:
    """Return what became of a build that has just failed a check."""
    if not build.failed:
        return "The build keeps its verdict, since it wasn't made for that model."
    if forced:
        return "Because of --force, the build is used anyway. serve needs --force too."
    if build.current or build.links:
        return "The build was in use already. It is now listed as failed, and serve refuses it."
    return (
        f"The build {build.record.id} is kept and listed as failed, and replaces no other build."
        " --force would use it anyway."
    )


def _link_to(build: Build) -> Path:
    workspace = Workspace(build.venv.parent.parent)
    ours = [workspace.current_link] * build.current + [workspace.names / n for n in build.names]
    return next(iter((*build.links, *ours)), build.venv)


def show_replaced(build: Build, replaced: Build | None) -> None:
    if replaced:
        differences = build.record.differences(replaced.record)
        how = "These differ:" if differences else "The settings are the same."
        say(f"the build {replaced.title}. {how}", "Replaces:  ")
        for difference in differences:
            say(difference, " " * 13)
        say(ShellCommand("rocmbuild use previous"), "Go back:   ")
