"""`rocmbuild wheelhouse`."""

from collections.abc import Collection
from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.builds.record import BuildRecord
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import UsageError
from rocmbuild.ui import builds, messages
from rocmbuild.ui.messages import say
from rocmbuild.wheelhouse import edit
from rocmbuild.wheelhouse.manifest import ListedBuild, Wheelhouse


@subcommand("wheelhouse", ("out",))
@click.argument("folder", type=Path, required=False)
@click.option(
    "--default", metavar="NAME", help="Make this build the default until another is marked."
)
@click.option("--force", is_flag=True, help="Let --default mark a build that failed a check.")
@click.option("--unmark", is_flag=True, help="Make the newest build the default again.")
@click.option(
    "--remove", metavar="NAME", multiple=True, help="Delete the build with this name or id."
)
@click.option("--prune", is_flag=True, help="Delete the damaged and the superseded builds.")
@click.option(
    "--keep",
    type=click.IntRange(min=1),
    metavar="N",
    help="How many builds --prune keeps. Default: 1.",
)
@click.option("--dry-run", is_flag=True, help="Only say which builds would be deleted.")
def command(
    call: Call,
    folder: Path | None,
    default: str | None,
    force: bool,
    unmark: bool,
    remove: tuple[str, ...],
    prune: bool,
    keep: int | None,
    dry_run: bool,
) -> None:
    """List the builds in a wheelhouse, delete some, or choose the default build.

    --prune keeps the default, the named builds, and the newest N for each GPU and Python.

    \b
    Examples:
      rocmbuild wheelhouse /mnt/share/wheelhouse
      rocmbuild wheelhouse --default 0123456789
      rocmbuild wheelhouse --prune --keep 3
    """
    if default and unmark:
        raise UsageError("--default and --unmark contradict each other.", "Leave one out.")
    if (keep and not prune) or (dry_run and (default or unmark)) or (force and not default):
        raise UsageError(
            "--keep goes with --prune, --dry-run with --prune or --remove, and --force with"
            " --default.",
            "See rocmbuild wheelhouse --help.",
        )
    house = Wheelhouse((folder or call.settings.out).resolve())
    doomed = {entry.name: entry for word in remove for entry in house.named(word)}
    if default or unmark:
        edit.mark_default(house, default, force=force)
    entries, freed = house.entries(), 0

    def choose() -> Collection[str]:
        nonlocal entries, freed
        if prune:
            doomed.update({entry.name: entry for entry in edit.superseded(house, keep or 1)})
        entries = [entry for entry in house.entries() if dry_run or entry.name not in doomed]
        freed = _size(house, edit.files_freed(house, doomed)) if doomed else 0
        for entry in doomed.values():
            say(f"the build {entry.id}", "would delete " if dry_run else "deleting ", "dim")
        return doomed

    if dry_run:
        choose()
    elif prune or remove:
        edit.remove(house, choose)
    if prune or remove:
        say(f"{'Would free' if dry_run else 'Freed'} {messages.size(freed)}.")
    call.answer.update(
        wheelhouse=house.root,
        builds=[_describe(house, entry, shown=not call.as_json) for entry in entries],
        removed=[entry.id for entry in doomed.values()],
        bytes=freed,
        dry_run=dry_run,
        sha256=(sha256 := files.sha256(house.sums_file)),
    )
    say(f"#sha256={sha256}", "To install from plain http, end the address with ", "dim")


def _describe(house: Wheelhouse, entry: ListedBuild, *, shown: bool) -> dict[str, object]:
    fault, manifest = edit.fault_of(house, entry), entry.manifest
    is_default = house.default(house.sums()) == entry.name
    about: dict[str, object] = {
        "id": entry.id,
        "name": next(iter(entry.names), entry.id),
        "names": entry.names,
        "full_name": entry.name,
        "default": is_default,
        "marked": (marked := house.choices().marked == entry.name),
        "damage": fault and fault.message,
    }
    notes = ["marked as the default" if marked else "default"] * is_default
    notes += [f"damaged: {fault.message}"] if fault else []
    if not manifest:
        if shown:
            messages.show(f"  {entry.id}  {', '.join(notes)}")
        return about
    record = replace(BuildRecord.of_manifest(manifest), date=manifest.sealed, checks=entry.checks)
    size = _size(house, house.files_of(entry.name))
    if shown:
        notes += [f"Python {manifest.python}", *["bundled"] * manifest.bundled]
        builds.show_build(record, entry.names, notes, messages.size(size), is_default)
    return builds.facts(record) | about | {"bundled": manifest.bundled, "size": size}


def _size(house: Wheelhouse, names: set[str]) -> int:
    return sum(file.stat().st_size for name in names if (file := house.root / name).is_file())
