"""`rocmbuild clean`."""

import contextlib
from pathlib import Path

import click

from rocmbuild import files
from rocmbuild.builds import cleaning, earlier
from rocmbuild.builds.store import Store
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.cache import our_folders
from rocmbuild.engine.workspace import Workspace
from rocmbuild.packages.supply import Supply
from rocmbuild.process import Task
from rocmbuild.ui import messages
from rocmbuild.ui.messages import say


@subcommand("clean", ("work-dir", "cache-dir"))
@click.option("--all", "everything", is_flag=True, help="Also delete all builds and logs.")
@click.option("--cache", is_flag=True, help="Also delete downloads and the compiler cache.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
def command(call: Call, everything: bool, cache: bool, dry_run: bool) -> None:
    """Free disk space: delete compile trees, and the builds that no link points at.

    It keeps the current build, the previous one, the last good one, named builds, and builds that
    a --venv link points to. A wheelhouse is never touched, nor an environment that a process is
    running from.
    """
    store, sweep = Store(Workspace(call.settings.work_dir)), cleaning.Sweep([], [], [])
    with contextlib.ExitStack() as held:
        if store.workspace.marker.exists():
            held.enter_context(store.workspace.locked())
            held.enter_context(store.switching())
            earlier.bring_up_to_date(store.workspace)
            sweep = cleaning.in_workspace(store.workspace, everything=everything)
        doomed = sweep.doomed + (our_folders(call.settings.cache_dir) if cache else [])
        kept = {build.record.vllm for build in store.all() if build.venv not in doomed}
        uvs = Supply(Task(), call.settings, Path()).uv.cache_folder()
        doomed += [] if uvs in doomed else cleaning.in_uvs_cache(uvs, kept)
        freed = cleaning.size(doomed)
        for path in doomed:
            if path.parent.parent != store.workspace.records(""):
                say(str(path), "would delete " if dry_run else "deleting ", "dim")
            if not dry_run:
                files.remove(path)
    for path in sweep.in_use:
        say(f"{path}: a process is running from it.", "kept ")
    for build in filter(None, map(store.at, sweep.unknown_links)):
        say(
            f"{build.venv}: an earlier rocmbuild made it, and didn't record its --venv links. To"
            f" delete it, run: rocmbuild builds --remove {build.record.id}",
            "kept ",
        )
    call.answer.update(removed=doomed, in_use=sweep.in_use, bytes=freed, dry_run=dry_run)
    verb, root = "Would free" if dry_run else "Freed", store.workspace.root
    say(f"{verb} {messages.size(freed)}." if doomed else f"Nothing to clean in {root}.")
