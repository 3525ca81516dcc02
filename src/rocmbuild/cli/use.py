"""`rocmbuild use`."""

import click

from rocmbuild.builds.store import BuildStore
from rocmbuild.checks import failures
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import CheckError
from rocmbuild.events import Note
from rocmbuild.serving import service
from rocmbuild.ui import builds
from rocmbuild.ui.messages import say, show_note


@subcommand("use", ("work-dir",))
@click.argument("name")
@click.option("--force", is_flag=True, help="Switch even to a build that failed a check.")
def command(call: Call, name: str, force: bool) -> None:
    """Make a build the current one. NAME is its name, its id, or `previous`.

    Nothing is installed or downloaded. A service that serves the current build is restarted. Any
    other running server keeps its build.

    \b
    Examples:
      rocmbuild use my-patch
      rocmbuild use previous
    """
    store = BuildStore(Workspace(call.settings.work_dir))
    store.find(name)  # A folder with no build gets no lock file.
    with store.switching():
        build = store.find(name)
        if not (build.venv / "bin/python").exists():
            raise CheckError(
                f"The build {build.title} is missing its Python, {build.venv / 'bin/python'}.",
                "Build or install it again.",
            )
        if build.failed and not force:
            raise CheckError(
                f"The build {build.title} failed these checks: {failures(build.record.checks)}.",
                f"rocmbuild verify --build {build.record.id} checks it again. --force switches to"
                " it anyway.",
            )
        replaced = store.make_current(build.venv)
    call.answer.update(
        build=builds.build_as_json(store.find("current")),
        replaced=replaced and replaced.record.id,
        venv=build.venv,
    )
    say(f"{build.title}, with vLLM {build.record.release}", "Current:   ")
    if build.failed:
        failed = failures(build.record.checks)
        text = f"This build failed these checks: {failed}. serve refuses it without --force."
        show_note(Note(text, warning=True))
    if (venv := call.settings.venv) and venv.resolve() != build.venv:
        text = (
            f"The setting venv names {venv}, so serve, verify and env keep using that environment."
        )
        show_note(Note(text, warning=True))
    if build.record.settings.get("editable"):
        show_note(Note("This build is editable, so it runs what its folder holds now."))
    builds.show_replaced(build, replaced)
    if replaced:
        command = f"rocmbuild wheelhouse --default {build.record.id}"
        show_note(Note(f"A wheelhouse keeps its default build. To change that too, run: {command}"))
    # A restart would only stop a service, since serve refuses a failed build.
    call.answer["restarted"] = names = (
        service.restart_followers(store.workspace.root) if replaced and not build.failed else []
    )
    for unit in names:
        say(unit, "Restarted: ")
