"""`rocmbuild install`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.builds import environment, install, migrate, record, verdict
from rocmbuild.builds.install import Installable
from rocmbuild.builds.store import BuildStore
from rocmbuild.checks import Check, passed, standing_checks, updated_checks
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.runner import Runner
from rocmbuild.engine.workspace import Workspace, claim_cache
from rocmbuild.errors import UsageError
from rocmbuild.host import gpus
from rocmbuild.host.view import HostView
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.pipeline import request
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import require_known_targets
from rocmbuild.ui import builds, messages, progress
from rocmbuild.verify import gpu

_SETTINGS = (
    *("venv", "arch", "python", "check-model", "skip-gpu-test", "offline", "torch-index"),
    *("vllm", "with", "work-dir", "cache-dir"),
)


@subcommand("install", _SETTINGS)
@click.argument("wheelhouse", required=False)
@click.option("--build", "name", metavar="NAME", help="Default: the best build for this machine.")
@click.option("--official", "published", is_flag=True, help="vLLM's own ROCm wheel, unpatched.")
@click.option("--force", is_flag=True, help="Use the build even if it fails a check.")
def command(
    call: Call, wheelhouse: str | None, name: str | None, published: bool, force: bool
) -> None:
    """Make an environment from WHEELHOUSE, and verify it. Needs no ROCm compiler.

    WHEELHOUSE is a folder, a .tar file, or the http(s) address of either. The environment becomes
    the current build, unless --venv names a folder for it. An earlier install in that folder is
    upgraded or repaired. A build that fails a check replaces no other build.

    A plain http address of another machine has to end with #sha256=HASH, which rocmbuild wheelhouse
    prints for a folder, and sha256sum for a .tar file.

    \b
    Examples:
      rocmbuild install /mnt/share/wheelhouse --venv ~/vllm-env
      rocmbuild install https://builds.example.org/wheelhouse.tar
      rocmbuild install --official
    """
    call.answer.update(venv=None, checks=[])
    if published == bool(wheelhouse):
        raise UsageError("Name either a WHEELHOUSE or --official.", "See rocmbuild install --help.")
    settings, workspace = call.settings, Workspace(call.settings.work_dir)
    require_known_targets(settings.arch, catalogue.load_catalogue(settings))
    request.check_extras(settings.with_)
    gpu.skipped(settings.skip_gpu_test)  # A misspelt name fails now, and not after the install.
    claim_cache(settings.cache_dir)
    store, link = BuildStore(workspace), settings.venv
    # If --venv is a link into a work folder, repoint it and leave the old build untouched.
    own_folder = link if link and not _leads_to_a_build(link) else None
    with (
        workspace.locked(),
        workspace.scratch("install") as scratch,
        contextlib.ExitStack() as held,
        contextlib.ExitStack() as swap,
    ):
        migrate.bring_up_to_date(workspace)
        if own_folder:
            environment.require_ours(own_folder)
        elif link:
            environment.require_free_for_link(link)
        with (
            progress.watching() as show,
            Runner(workspace, show).logged("install") as task,
        ):
            fetcher = Fetcher(task, settings, scratch)
            if wheelhouse:
                installable = install.from_wheelhouse(
                    settings, fetcher, wheelhouse, name, force=force
                )
            else:
                installable = install.from_vllm(settings, fetcher)
            for flag, why in _idle_flags(call, installable, published, name):
                task.note(f"{flag} has no effect: {why}.", warning=True)
            venv = own_folder or install.place_in(store, installable)
            held.enter_context(environment.holding(venv))
            before = verdict.stored(venv) if installable.is_in(venv) else ()
            made = swap.enter_context(install.installed(installable, venv))
        changed = made != venv
        checks, found, log = _verify(
            call, installable, venv, made, before, again=changed, force=force
        )
        if changed:
            files.copy(workspace.log("install"), made / record.LOGS / "install.log")
        swap.close()
        if changed and install.has_added_code(venv):
            messages.say(f"{venv}/lib keeps your own files, so it is checked again with them.")
            checks, found, log = _verify(
                call, installable, venv, venv, checks, again=True, force=force
            )
        if found:
            verdict.tell_wheelhouses(venv, found, messages.show_note)
        is_accepted, replaced = passed(checks) or force, None
        with store.switching():
            if is_accepted and link and not own_folder:
                store.link(venv, link)
            elif is_accepted and not link:
                replaced = store.make_current(venv)
    build = store.at(venv)
    assert build
    call.answer.update(
        build=builds.build_as_json(build), changed=changed, replaced=replaced and replaced.record.id
    )
    builds.show_result(None, venv, checks, build, replaced, force)
    verdict.require_passed(checks, log, builds.fate(build, force))


def _leads_to_a_build(link: Path) -> bool:
    target = link.resolve()
    return link.is_symlink() and Workspace(target.parent.parent).marker.exists()


def _verify(
    call: Call,
    installable: Installable,
    venv: Path,
    made: Path,
    before: tuple[Check, ...],
    *,
    again: bool,
    force: bool,
) -> tuple[tuple[Check, ...], list[Check], Path | None]:
    """Check the environment `made` for `venv`, and write its record, unless it already passed.

    `before` holds what was recorded on this machine for the build. Return the standing results,
    what this run found, and the log.
    """
    settings, known, view = call.settings, record.read_record(made), HostView()
    targets = settings.arch or installable.record.arch
    host = gpu.obstacle(view, targets) or gpus.describe_gpus(view, targets)
    asked = files.digest([settings.check_model, settings.skip_gpu_test, settings.arch, host])
    is_settled = passed(before) and not any(check.lacked_memory for check in before)
    if known and known.checked_with == asked and is_settled and not again:
        messages.say(f"The build {known.id} is installed already, so there is nothing to do.")
        call.answer.update(venv=venv, checks=before)
        return before, [], None
    messages.say("Checking the environment. With a GPU, this takes a few minutes.")
    # Of the results from the machine that made the build, only what went wrong counts here.
    theirs = tuple(one for one in installable.record.checks if one.status == "fail" or one.faults)
    archs = settings.arch if "arch" in settings.given else ()
    about = replace(installable.record, checks=before or installable.record.checks)
    found, log = verdict.run(made, about, settings, view, archs=archs)
    checks = standing_checks(before or theirs, found)
    call.answer.update(venv=venv, checks=checks)
    if not (passed(checks) or force) and install.displaces_another(installable, venv):
        builds.show_build_checks(checks)
        verdict.require_passed(checks, log, f"{venv} keeps its earlier build. --force replaces it.")
    stored = updated_checks(before, checks)
    if [check.status for check in stored] != [check.status for check in checks]:
        asked = ""  # The record doesn't show what this run found.
    record.write_record(
        made, replace(known or installable.record, checks=stored, checked_with=asked)
    )
    return checks, found, log


def _idle_flags(
    call: Call, installable: Installable, published: bool, name: str | None
) -> Iterator[tuple[str, str]]:
    if published and name:
        yield "--build", "it chooses among the builds of a wheelhouse"
    if not published and "vllm" in call.flags:
        yield "--vllm", "a wheelhouse's build has its own vLLM. Choose a build with --build"
    if installable.bundled and "torch-index" in call.flags:
        yield "--torch-index", "this build is a bundle, which holds its torch"
