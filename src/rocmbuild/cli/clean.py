"""`rocmbuild clean`."""

import contextlib
from pathlib import Path

import click

from rocmbuild import files
from rocmbuild.builds import clean, migrate
from rocmbuild.builds.store import BuildStore
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.workspace import Workspace
from rocmbuild.owned import Ledger
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.process import Task
from rocmbuild.serving import service
from rocmbuild.ui import messages
from rocmbuild.ui.builds import show_kept
from rocmbuild.ui.messages import say


@subcommand("clean", ("work-dir", "cache-dir"))
@click.option(
    "--all", "everything", is_flag=True, help="Also delete all builds, logs and tuning results."
)
@click.option("--cache", is_flag=True, help="Also delete downloads and the compiler cache.")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
def command(call: Call, everything: bool, cache: bool, dry_run: bool) -> None:
    """Free disk space: delete compile trees, and the builds that no link points at.

    It keeps the current build, the previous one, the last good one, named builds, and builds that
    a --venv link points to or a service uses. It deletes only what rocmbuild recorded as its own,
    and never a wheelhouse, nor an environment that a process is running from.
    """
    workspace, ledger = Workspace(call.settings.work_dir), Ledger(call.settings.cache_dir, "cache")
    store, sweep = BuildStore(workspace), clean.Cleanup([], [], [])
    cached = clean.in_cache(ledger) if cache else sweep
    with contextlib.ExitStack() as held:
        if workspace.exists:
            held.enter_context(workspace.locked())
            held.enter_context(store.switching())
            migrate.bring_up_to_date(workspace)
        if workspace.exists or workspace.ledger.exists:  # `tune` alone leaves no marker.
            sweep = clean.in_workspace(
                workspace, service.served_builds(store), everything=everything
            )
        uvs = Fetcher(Task(), call.settings, Path()).uv.cache_folder()
        unpacked = [] if uvs in cached.doomed else clean.in_uvs_cache(uvs, workspace, sweep.doomed)
        doomed = [part for path in sweep.doomed for part in workspace.ledger.parts(path)]
        doomed += [*(part for path in cached.doomed for part in ledger.parts(path)), *unpacked]
        freed = clean.size(doomed)
        for path in doomed:
            if path.parent.parent != workspace.records(""):
                say(str(path), "would delete " if dry_run else "deleting ", "dim")
        if not dry_run:
            for path in sweep.doomed:
                show_kept(clean.delete(workspace, path))
            for path in cached.doomed:
                ledger.remove(path)
                ledger.prune(path)
            for path in unpacked:
                files.remove(path)
    for path in (in_use := sweep.in_use + cached.in_use):
        say(f"{path}: a running process uses it.", "kept ")
    for build in filter(None, map(store.at, sweep.unknown_links)):
        say(
            f"{build.venv}: an earlier rocmbuild made it, and didn't record its --venv links. To"
            f" delete it, run: rocmbuild builds --remove {build.record.id}",
            "kept ",
        )
    call.answer.update(removed=doomed, in_use=in_use, bytes=freed, dry_run=dry_run)
    verb, root = "Would free" if dry_run else "Freed", workspace.root
    say(f"{verb} {messages.size(freed)}." if doomed else f"Nothing to clean in {root}.")
