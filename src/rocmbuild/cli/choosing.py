"""The `--build` flag, which makes a command use a build other than the current one."""

from pathlib import Path

import click

from rocmbuild.builds.store import Store
from rocmbuild.cli.common import Call
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError

build_option = click.option(
    "--build", metavar="NAME", help="A build's name or id, or previous. Default: the current build."
)


def environment(call: Call, build: str | None) -> Path:
    """Return the environment of --build, or else --venv, or else the current build."""
    if build and "venv" in call.flags:
        raise UsageError("--build and --venv each name an environment.", "Leave one out.")
    if call.settings.venv and not build:
        return call.settings.venv
    return Store(Workspace(call.settings.work_dir)).find(build or "current").venv
