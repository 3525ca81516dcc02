"""The commands that take builds to other machines: install, wheelhouse and matrix."""

from pathlib import Path

import click

from rocmbuild import files
from rocmbuild.builds import verdict
from rocmbuild.builds.install import Installer
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import CheckError, UsageError
from rocmbuild.settings import EVERYDAY
from rocmbuild.sources import origins
from rocmbuild.stacks import catalogue, matrix
from rocmbuild.ui import builds, progress
from rocmbuild.ui.messages import say, show_note, show_table, size
from rocmbuild.wheelhouse import edit
from rocmbuild.wheelhouse.manifest import Wheelhouse

_INSTALL_SETTINGS = (
    *("venv", "arch", "python", "check-model", "skip-gpu-test", "offline", "torch-index"),
    *("vllm", "with", "work-dir", "cache-dir"),
)


@subcommand(
    "install",
    _INSTALL_SETTINGS,
    {EVERYDAY: ("venv", "build"), "vLLM's own wheel": ("official", "vllm")},
)
@click.argument("wheelhouse", required=False)
@click.option("--build", "name", metavar="NAME", help="Default: the best build for this machine.")
@click.option("--official", "published", is_flag=True, help="vLLM's own ROCm wheel, unpatched.")
@click.option("--force", is_flag=True, help="Use the build even if it fails a check.")
def install_command(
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
    installer = Installer(call.settings, call.flags, force, progress.watching, say, show_note)
    try:
        done = installer.install(wheelhouse, name)
    except CheckError:
        builds.show_build_checks(installer.checks)
        raise
    finally:
        call.answer.update(venv=installer.venv, checks=installer.checks)
    build, replaced = done.build, done.replaced
    call.answer.update(
        build=builds.build_as_json(build),
        changed=done.changed,
        replaced=replaced and replaced.record.id,
    )
    builds.show_result(None, installer.venv or build.venv, installer.checks, build, replaced, force)
    verdict.require_passed(installer.checks, done.log, builds.fate(build, force))


@subcommand("wheelhouse", ("out",), {"Deleting builds": ("remove", "prune", "keep", "dry-run")})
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
def wheelhouse_command(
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
    removed, freed = edit.change(
        house,
        remove,
        (keep or 1) if prune else None,
        default,
        unmark=unmark,
        force=force,
        dry_run=dry_run,
    )
    for entry in removed:
        say(f"the build {entry.id}", "would delete " if dry_run else "deleting ", "dim")
    if prune or remove:
        say(f"{'Would free' if dry_run else 'Freed'} {size(freed)}.")
    entries = house.entries_in(house.sums(), house.choices())
    call.answer.update(
        wheelhouse=house.root,
        builds=[builds.show_listed(house, entry, quietly=call.as_json) for entry in entries],
        removed=[entry.id for entry in removed],
        bytes=freed,
        dry_run=dry_run,
        sha256=(sha256 := files.sha256(house.sums_file)),
    )
    say(f"#sha256={sha256}", "To install from plain http, end the address with ", "dim")


@subcommand("matrix", ("rocm", "arch", "vllm"), {EVERYDAY: ("rocm",)})
@click.option(
    "--also",
    metavar="SOURCE",
    multiple=True,
    help="Add the jobs of another vLLM: a release of the catalogue, latest or main.",
)
@click.option("--sdk-only", is_flag=True, help="Leave out the stacks that need a system ROCm.")
def matrix_command(call: Call, also: tuple[str, ...], sdk_only: bool) -> None:
    """List the CI jobs: one for each ROCm release, GPU and vLLM. --rocm and --arch filter.

    The targets come from the catalogue, not from this machine. A job that is known to fail is left
    out unless --rocm names its release. This uses no network, so latest is the catalogue's newest
    release, and main is assumed to need the same torch.

    \b
    Examples:
      rocmbuild matrix
      rocmbuild matrix --arch gfx942 --json
      rocmbuild matrix --also latest --also main
    """
    call.answer["include"] = []
    known = catalogue.load_catalogue(call.settings)
    facts = origins.origin(call.settings, known).facts
    cells, left_out = matrix.of_settings(call.settings, known, facts, also, sdk_only)
    call.answer.update(include=cells, left_out=left_out)
    if call.as_json:
        return
    rows = []
    for cell in cells:
        system = f"system ROCm, as in {cell.image}" if cell.image else "system ROCm"
        where = "AMD's pip SDK" if cell.compiler == "sdk" else system
        rows.append((cell.name, "; ".join(filter(None, (where, cell.warning)))))
    rows += [(absent.name, f"left out: {absent.reason}") for absent in left_out]
    show_table((), rows, styles=["bold"] * len(cells) + ["dim"] * len(left_out))
