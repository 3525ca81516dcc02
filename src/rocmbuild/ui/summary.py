"""The final summary of a build or install: what was made, how to use it, and what was checked."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from rocmbuild.builds.store import Build
from rocmbuild.checks import Check
from rocmbuild.engine.workspace import Workspace
from rocmbuild.ui.messages import say, show_checks


def show_proof(checks: Sequence[Check]) -> None:
    proven = [check for check in checks if check.status in ("ok", "warn")]
    for title, group in (
        ("Proven:", proven),
        ("Not proven:", [c for c in checks if c not in proven]),
    ):
        if group:
            say(label=title)
            show_checks(group)


def show_result(
    wheel: Path | None,
    venv: Path,
    checks: Sequence[Check],
    build: Build | None,
    replaced: Build | None,
) -> None:
    say()
    show_proof(checks)
    say()
    if build:
        say(f"{build.title}, with vLLM {build.record.release}", "Build:     ")
    if wheel:
        say(str(wheel), "Wheel:     ")
    # `clean` deletes an environment once no link leads to it, so show a link's path.
    lasting = _link_to(build) if build else venv
    say(f"source {shlex.quote(str(lasting / 'bin/activate'))}", "Activate:  ")
    if build and build.names and not build.current:
        say(f"rocmbuild use {build.names[0]}", "Switch:    ")
    if build:
        show_replaced(build, replaced)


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
        say("rocmbuild use previous", "Go back:   ")
