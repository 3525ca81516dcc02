"""`rocmbuild serve --service` and `--remove-service`."""

import sys
from collections.abc import Sequence
from pathlib import Path

import click
from click.core import ParameterSource

from rocmbuild import process
from rocmbuild.builds.store import BuildStore
from rocmbuild.cli.common import Call
from rocmbuild.credentials import set_aside
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import ShellCommand
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.serving import command, flags, service
from rocmbuild.serving.plan import SECRET_FLAGS, Plan
from rocmbuild.serving.service import Service
from rocmbuild.ui.messages import STYLES, say, show_note, show_verbatim

_NOT_REPEATED = ("words", "as_service", "dry_run", "as_json", "work_dir", "image", "update")
_OURS = ("ROCMBUILD_*", "XDG_*_HOME")


def install(
    call: Call,
    unit: Service,
    name: str,
    given: Sequence[str],
    plan: Plan,
    image: str | None,
    follows_current: bool,
    log: Path,
    view: HostView,
) -> None:
    """Install a systemd service that runs the current `serve` command line."""
    work = call.settings.work_dir
    argv = [sys.executable, "-P", "-m", "rocmbuild", "serve", name, f"--work-dir={work}"]
    argv += [*_typed_options(work), *([] if image is None else ["--container", image])]
    public = [one for one in flags.parse(given, "") if one.name not in SECRET_FLAGS]
    # Everyone can read a unit, so a secret in a flag goes to the environment file.
    words, hidden = set_aside([word for one in public for word in one.words])
    argv += ["--", *words] if words else []
    text = unit.unit(argv, Path.cwd(), work if follows_current else None)
    wanted = (*command.PASSED, *command.NETWORK, *command.ENGINE_CLIENT, *_OURS)
    variables = process.inherited(*wanted) | plan.secrets | hidden
    variables["PATH"] = process.search_path()
    call.answer.update(service=unit.name, unit=text, unit_file=unit.unit_file, log=log)
    if not (dry_run := click.get_current_context().params["dry_run"]):
        service.require_systemd()
    for advice in filter(
        None, (service.lingering_advice(view), service.cache_advice(Path(sys.prefix)))
    ):
        show_note(Note(advice, warning=True))
    if dry_run:
        say(f"{unit.variables_file} would get {', '.join(sorted(variables))}.")
        say(f"{unit.unit_file} would be:")
        show_verbatim(text)
        return
    unit.install(text, variables)
    say(f"{unit.name}, which is now starting the server", "installed: ", STYLES["ok"])
    say(ShellCommand(f"journalctl --user --unit {unit.name} --follow"), "watch it:  ")
    if not plan.is_headless:
        say(ShellCommand(f"rocmbuild smoke --url {plan.url}"), "test it:   ")
    say(str(log), "its log:   ")


def remove(call: Call, unit: Service, dry_run: bool) -> None:
    call.answer["service"] = unit.name
    if dry_run:
        say(f"Would stop {unit.name}, and delete {unit.unit_file} and {unit.variables_file}.")
    else:
        unit.remove()
        say(f"{unit.name}. Its logs are kept.", "removed: ")


def _typed_options(work: Path) -> list[str]:
    context, words = click.get_current_context(), []
    for option in context.command.params:
        name = option.name or ""
        is_typed = context.get_parameter_source(name) == ParameterSource.COMMANDLINE
        if is_typed and name not in _NOT_REPEATED:
            value = context.params[name]
            if name == "build":
                value = BuildStore(Workspace(work)).lasting_name(value)
            if isinstance(value, bool):
                words.append((option.opts if value else option.secondary_opts)[0])
            else:
                values = value if option.multiple else [value]
                words += [f"{option.opts[0]}={one}" for one in values]
    return words
