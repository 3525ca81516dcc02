"""Show builds: in a list, what a new one will change, a switch, and the summary at the end."""

import shlex
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from msgspec.structs import replace

from rocmbuild.builds.record import BuildRecord
from rocmbuild.builds.store import Build
from rocmbuild.checks import Check, failures, known_faults, passed, verdict_of
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import ShellCommand
from rocmbuild.events import Note
from rocmbuild.ui import messages
from rocmbuild.ui.messages import Printer, say, show_checks, show_note
from rocmbuild.wheelhouse import edit
from rocmbuild.wheelhouse.manifest import ListedBuild, Wheelhouse


def facts(record: BuildRecord) -> dict[str, object]:
    keys = ("id", "date", "vllm", "commit", "rocm", "torch", "arch", "settings", "checks", "size")
    more: dict[str, object] = {"patches": list(record.patches), "passed": passed(record.checks)}
    more |= {"verdict": verdict_of(record.checks), "faults": known_faults(record.checks)}
    return {key: getattr(record, key) for key in keys} | more


def build_as_json(build: Build) -> dict[str, object]:
    return facts(build.record) | {
        "name": next(iter(build.names), build.record.id),
        "names": build.names,
        "current": build.current,
        "previous": build.previous,
        "links": build.links,
        "venv": build.venv,
    }


def show_build(
    record: BuildRecord, names: Sequence[str], notes: Sequence[str], size: str, star: bool
) -> None:
    date = datetime.fromisoformat(record.date).astimezone().strftime("%Y-%m-%d %H:%M")
    if (verdict := verdict_of(record.checks)) != "passed":
        notes = [*notes, verdict.replace("-", " ")]
    title = f"{'*' if star else ' '} {'  '.join([record.id, *names])}  "
    messages.show(f"{date}  {size}  {', '.join(notes)}".rstrip(), title)
    own, ours = record.own_patches, len(record.patches) - len(record.own_patches)
    patches = ", ".join([*[f"{ours} of rocmbuild's"] * bool(ours), *own]) or "none"
    for line in (
        f"vLLM {record.release} for {', '.join(record.arch) or 'its own targets'}",
        f"ROCm {record.rocm or 'not recorded'}, torch {record.torch}",
        f"patches: {patches}; checks: {_checks(record)}",
    ):
        messages.show(line, "    ", "")


def show_build_checks(checks: Sequence[Check], out: Printer = say) -> None:
    for title, group in (
        ("Proven:", [c for c in checks if c.status == "ok"]),
        ("Warnings:", [c for c in checks if c.status == "warn" and not c.faults]),
        ("Known faults:", [c for c in checks if c.status == "warn" and c.faults]),
        ("Not proven:", [c for c in checks if c.status in ("fail", "skip")]),
    ):
        if group:
            out(label=title)
            show_checks(group, out)


def show_result(
    wheel: Path | None,
    venv: Path,
    checks: Sequence[Check],
    build: Build | None,
    replaced: Build | None,
    forced: bool = False,
) -> None:
    say()
    show_build_checks(checks)
    say()
    if build:
        say(f"{build.title}, with vLLM {build.record.release}", "Build:     ")
    if wheel:
        say(str(wheel), "Wheel:     ")
    if not (passed(checks) or forced):
        return
    # `clean` deletes an environment once no link leads to it, so show a link's path.
    lasting = _link_to(build) if build else venv
    say(ShellCommand(f"source {shlex.quote(str(lasting / 'bin/activate'))}"), "Activate:  ")
    if build and build.names and not build.current:
        say(ShellCommand(f"rocmbuild use {build.names[0]}"), "Switch:    ")
    if build:
        show_replaced(build, replaced)


def fate(build: Build, forced: bool) -> str:
    """Return what became of a build that has just failed a check."""
    if not build.failed:
        return "The build keeps its verdict, since it wasn't made for that model."
    if forced:
        return "Because of --force, the build is used anyway. serve needs --force too."
    if build.current or build.links:
        return "The build was in use already. It is now listed as failed, and serve refuses it."
    return (
        f"The build {build.record.id} is kept and listed as failed, and replaces no other build."
        " --force would use it anyway."
    )


def show_replaced(build: Build, replaced: Build | None) -> None:
    if replaced:
        differences = build.record.differences(replaced.record)
        how = "These differ:" if differences else "The settings are the same."
        say(f"the build {replaced.title}. {how}", "Replaces:  ")
        for difference in differences:
            say(difference, " " * 13)
        say(ShellCommand("rocmbuild use previous"), "Go back:   ")


def show_kept(kept: list[Path]) -> None:
    if kept:
        more = f" and {len(kept) - 1} more files" if kept[1:] else ""
        say(f"{kept[0]}{more}, which rocmbuild didn't make.", "kept ")


def show_removed(build: Build, kept: list[Path]) -> None:
    show_kept(kept)
    say(f"Removed the build {build.title}.")


def show_switch(build: Build, replaced: Build | None, venv: Path | None) -> None:
    """Show that `build` has become current. `venv` is the setting of that name."""
    say(f"{build.title}, with vLLM {build.record.release}", "Current:   ")
    if build.failed:
        failed = failures(build.record.checks)
        text = f"This build failed these checks: {failed}. serve refuses it without --force."
        show_note(Note(text, warning=True))
    if venv and venv.resolve() != build.venv:
        text = (
            f"The setting venv names {venv}, so serve, verify and env keep using that environment."
        )
        show_note(Note(text, warning=True))
    if build.record.settings.get("editable"):
        show_note(Note("This build is editable, so it runs what its folder holds now."))
    show_replaced(build, replaced)
    if replaced:
        command = f"rocmbuild wheelhouse --default {build.record.id}"
        show_note(Note(f"This changes no wheelhouse. To choose its default too, run: {command}"))


def show_listed(house: Wheelhouse, entry: ListedBuild, *, quietly: bool) -> dict[str, object]:
    """Show a wheelhouse's build, unless `quietly`, and return it as JSON."""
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
        if not quietly:
            messages.show(f"  {entry.id}  {', '.join(notes)}")
        return about
    record = replace(BuildRecord.of_manifest(manifest), date=manifest.sealed, checks=entry.checks)
    size = house.size_of(house.files_of(entry.name))
    if not quietly:
        notes += [f"Python {manifest.python}", *["bundled"] * manifest.bundled]
        show_build(record, entry.names, notes, messages.size(size), is_default)
    return facts(record) | about | {"bundled": manifest.bundled, "size": size}


def _checks(record: BuildRecord) -> str:
    if not record.checks:
        return "not recorded"
    parts = [f"{sum(check.status == 'ok' for check in record.checks)} of {len(record.checks)} ok"]
    for status, verb in (("fail", "failed"), ("warn", "warned"), ("skip", "skipped")):
        if named := [check.id for check in record.checks if check.status == status]:
            parts.append(f"{' and '.join(named)} {verb}")
    if left_out := {test for one in record.checks if one.status != "skip" for test in one.skipped}:
        parts.append(f"{len(left_out)} of the GPU tests left out")
    if outdated := [check.id for check in record.checks if check.outdated]:
        parts.append(f"{' and '.join(outdated)} by an earlier rocmbuild's weaker tests")
    faults = ", ".join(known_faults(record.checks))
    return ", ".join(parts) + (f"; known faults: {faults}" if faults else "")


def _link_to(build: Build) -> Path:
    workspace = Workspace(build.venv.parent.parent)
    ours = [workspace.current_link] * build.current + [workspace.names / n for n in build.names]
    return next(iter((*build.links, *ours)), build.venv)
