"""`rocmbuild env`."""

import os
import shlex
from pathlib import Path

import click

from rocmbuild.cli.common import Call, build_option, subcommand
from rocmbuild.errors import UsageError
from rocmbuild.ui.messages import show_verbatim

_SCRIPTS = {"bash": "activate", "zsh": "activate", "sh": "activate", "fish": "activate.fish"}


@subcommand("env", ("venv", "work-dir"))
@click.option("--shell", type=click.Choice(list(_SCRIPTS)), help="Default: taken from $SHELL.")
@build_option
def command(call: Call, shell: str | None, build: str | None) -> None:
    """Print the shell line that activates the current build.

    \b
    Examples:
      eval "$(rocmbuild env)"
      rocmbuild env --shell fish | source
    """
    venv = call.environment(build)
    shell = shell or Path(os.environ.get("SHELL", "sh")).name
    script = venv / "bin" / _SCRIPTS.get(shell, "activate")
    if not script.exists():
        raise UsageError(f"{script} doesn't exist.", "Point --venv at a virtual environment.")
    if shell == "fish":  # Unlike other shells, fish has escapes inside single quotes.
        line = "source '{}'".format(str(script).replace("\\", "\\\\").replace("'", "\\'"))
    else:
        line = f". {shlex.quote(str(script))}"
    call.answer.update(venv=venv, activate=line)
    show_verbatim(f"{line}\n")
