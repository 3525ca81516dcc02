"""`rocmbuild builds`."""

import click

from rocmbuild.builds import record
from rocmbuild.builds.store import BuildStore
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.serving import service
from rocmbuild.ui import messages
from rocmbuild.ui.builds import build_as_json, show_build, show_kept
from rocmbuild.ui.messages import say


@subcommand("builds", ("work-dir",))
@click.option(
    "--remove", metavar="NAME", multiple=True, help="Delete the build with this name or id."
)
def command(call: Call, remove: tuple[str, ...]) -> None:
    """List the builds in the work folder, the newest first.

    \b
    Examples:
      rocmbuild builds
      rocmbuild builds --remove my-patch
    """
    store = BuildStore(Workspace(call.settings.work_dir))
    doomed = {build.venv: build for build in map(store.find, remove)}
    if doomed:
        with store.workspace.locked(), store.switching():
            served = service.served_builds(store)
            for build in filter(None, map(store.at, doomed)):
                if unit := served.get(build.venv):
                    raise UsageError(
                        f"The service {unit} uses the build {build.title}.",
                        "Run its serve command with another --build, or with --remove-service.",
                    )
                show_kept(store.remove(build))
                say(f"Removed the build {build.title}.")
    builds = store.all()
    sizes = [build.record.size or record.size_of(build.venv) for build in builds]
    call.answer["builds"] = [
        build_as_json(build) | {"size": size} for build, size in zip(builds, sizes, strict=True)
    ]
    call.answer["removed"] = [build.record.id for build in doomed.values()]
    if call.as_json:
        return
    for build, size in zip(builds, sizes, strict=True):
        notes = [*build.roles, *(f"linked from {link}" for link in build.links)]
        show_build(build.record, build.names, notes, messages.size(size), build.current)
    if not builds:
        say(f"There is no build in {store.workspace.root}. `all` or `install` makes one.")
