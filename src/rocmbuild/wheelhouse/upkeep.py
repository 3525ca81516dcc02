"""Change a wheelhouse's builds and default, keeping it consistent at every moment."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.checks import Check, failures, passed, verdict_of
from rocmbuild.errors import CheckError, RocmbuildError, UsageError
from rocmbuild.wheelhouse import history, simple_index
from rocmbuild.wheelhouse.manifest import SETUP_SCRIPT, TOOL, Choices, Entry, Wheelhouse


@dataclass
class Draft:
    sums: dict[str, str]
    """The file hashes. A file removed from here is deleted once the new SHA256SUMS is written."""
    choices: Choices
    default: str | None


@contextlib.contextmanager
def changing(house: Wheelhouse) -> Iterator[Draft]:
    with files.locked(house.root / ".lock"):
        before = house.sums()
        draft = Draft(dict(before), house.choices(), house.default(before))
        yield draft
        _publish(house, draft)
        for name in before.keys() - draft.sums.keys():
            _delete(house, house.root / name)


def _publish(house: Wheelhouse, draft: Draft) -> None:
    sums, choices, default = draft.sums, draft.choices, draft.default
    entries = house.entries_in(sums, choices)
    barred = {one.name for one in entries if one.failed and one.name != choices.forced}
    ids = {one.id for one in entries}
    choices.rechecked = {key: checks for key, checks in choices.rechecked.items() if key in ids}
    if choices.marked in barred:
        choices.marked = None
    if default in barred:
        default = _newest(house, entries, choices)
    if choices.forced != default:
        choices.forced = None
    if default is None:
        for plain in house.documents():
            sums.pop(plain.name, None)
    elif _is_intact(house, default, sums):
        for document, plain in zip(house.documents(default), house.documents(), strict=True):
            sums[files.copy(document, plain).name] = sums[document.name]
    packages = {name: sha256 for name, sha256 in sums.items() if not name.startswith(f"{TOOL}/")}
    preferred = house.files_of("") if _is_intact(house, "", sums) else ()
    texts = simple_index.pages(packages, preferred, _only_in(house, entries, barred))
    texts[house.choices_file.name] = files.to_json(draft.choices).decode() + "\n"
    for name in [name for name in sums if name.startswith("simple/")]:
        del sums[name]
    for name, text in texts.items():
        if not (house.root / name).exists() or (house.root / name).read_text() != text:
            files.write(house.root / name, text)
        sums[name] = files.sha256(house.root / name)
    files.write(house.sums_file, "".join(f"{sums[name]}  {name}\n" for name in sorted(sums)))


def _only_in(house: Wheelhouse, entries: list[Entry], names: Collection[str]) -> set[str]:
    """Return the files that the builds `names` have, and no other build."""
    held = {one.name: house.files_of(one.name) for one in entries if names and one.manifest}
    theirs = {file for name in names for file in held.get(name, ())}
    return theirs.difference(*(held[name] for name in held if name not in names))


def _is_intact(house: Wheelhouse, name: str, sums: dict[str, str]) -> bool:
    try:
        return all(house.require_unchanged(file.name, sums) for file in house.documents(name))
    except CheckError:
        return False


def _delete(house: Wheelhouse, file: Path) -> None:
    if file.parent.resolve().is_relative_to(house.root.resolve()) and not file.is_dir():
        file.unlink(missing_ok=True)
        for folder in file.parents:
            if folder == house.root or not folder.exists() or any(folder.iterdir()):
                break
            folder.rmdir()


def fault_of(house: Wheelhouse, entry: Entry) -> RocmbuildError | None:
    """Return a build's fault, or None. Its wheels are checked for existence but not hashed."""
    if entry.fault:
        return entry.fault
    gone = sorted(name for name in house.files_of(entry.name) if not (house.root / name).exists())
    fix = "Copy the wheelhouse again, or build it again."
    return CheckError(f"{house.root / gone[0]} is missing.", fix) if gone else None


def mark_default(house: Wheelhouse, word: str | None, *, force: bool = False) -> None:
    """Make a build the default until another is marked.

    With None, the default is the newest build that hasn't failed.
    """
    house.entries()  # A folder that is no wheelhouse gets no lock file.
    with changing(house) as draft:
        draft.choices.marked = None
        if word:
            entry = house.named(word)[0]
            if fault := fault_of(house, entry):
                raise fault
            if entry.failed and not force:
                raise CheckError(
                    f"The build {entry.id} failed these checks: {failures(entry.checks)}.",
                    "Choose another build. --force makes this one the default anyway.",
                )
            draft.choices.forced = entry.name if entry.failed else None
            draft.default = draft.choices.marked = entry.name
        else:
            draft.default = _newest(house, house.entries(), draft.choices)


def record_failure(house: Wheelhouse, build_id: str, found: Sequence[Check]) -> bool:
    """Record a later run of a build's checks, if that run finds a failure or clears one.

    Return whether the build's listing as failed has changed.
    """

    def listed() -> tuple[Check, ...]:
        entries = house.entries_in(house.sums(), house.choices())
        return next((one.checks for one in entries if one.id == build_id), ())

    def failing(checks: Sequence[Check]) -> dict[str, set[str]]:
        return {check.id: {*check.failed} for check in checks if check.status == "fail"}

    if not (before := listed()) or failing(before) == failing(history.updated(before, found)):
        return False
    with changing(house) as draft:
        after = history.updated(listed(), [replace(check, hosts=()) for check in found])
        draft.choices.rechecked[build_id] = after
        entries = house.entries_in(draft.sums, draft.choices)
        draft.default = draft.default or _newest(house, entries, draft.choices)
    return passed(before) != passed(after)


def superseded(house: Wheelhouse, keep: int) -> list[Entry]:
    """Return the damaged builds, and all but the `keep` newest for each GPU and Python.

    The default, the named builds and the newest that passed its checks are always kept. A failed
    build supersedes only failed builds.
    """
    sums, choices, found = house.sums(), house.choices(), []
    default, marked = house.default(sums), choices.marked
    if house.choices_file.name in sums:  # Only this file says which builds have names.
        try:
            house.require_unchanged(house.choices_file.name, sums)
        except CheckError as error:
            error.fix = "Restore it from a copy, or delete builds one by one with --remove."
            raise
    seen: dict[object, list[str]] = {}
    for entry in house.entries():
        build, fault = entry.manifest, fault_of(house, entry)
        if isinstance(fault, UsageError):  # A newer rocmbuild wrote this build.
            raise fault
        # A build that was made with --name is superseded once another build has that name.
        abandoned = entry.name in choices.aside and not entry.names and entry.name != default
        if fault or not build or abandoned:
            found.append(entry)
        elif entry.name != marked and (entry.name == default or not entry.names):
            newer = seen.setdefault((build.archs, build.python, build.bundled), [])
            verdict = verdict_of(entry.checks)
            rivals = [other for other in newer if entry.failed or other != "failed"]
            has_passed = verdict in ("passed", "partly-checked")
            is_last_good = has_passed and {verdict, "passed"}.isdisjoint(newer)
            if len(rivals) >= keep and entry.name != default and not is_last_good:
                found.append(entry)
            newer.append(verdict)
    # A build that was written twice keeps the entry that says that it failed.
    stays = {one.id for one in house.entries() if one.failed and one not in found}
    return [one for one in found if not (one.id in stays and _records_failure(one))]


def _records_failure(entry: Entry) -> bool:
    return bool(entry.manifest and failures(entry.manifest.judged_checks))


def files_freed(house: Wheelhouse, doomed: Collection[str]) -> set[str]:
    """Return the files that only the builds `doomed` need."""
    sums, kept = house.sums(), [one for one in house.entries() if one.name not in doomed]
    freed = {file.name for name in doomed for file in house.documents(name)}
    if all(one.manifest for one in kept):  # Otherwise the needed wheels are unknown.
        needed = {name for one in kept for name in house.files_of(one.name)}
        wheels = {name for name in sums if name.endswith(".whl")}
        tool = {name for name in sums if name.startswith((f"{TOOL}/", SETUP_SCRIPT))}
        bundled = any(one.manifest and one.manifest.bundled for one in kept)
        freed |= (wheels - needed - tool) | (set() if bundled else tool)
    return freed & sums.keys()


def remove(house: Wheelhouse, doomed: Collection[str]) -> None:
    with changing(house) as draft:
        choices, kept = draft.choices, [one for one in house.entries() if one.name not in doomed]
        for name in files_freed(house, doomed):
            del draft.sums[name]
        choices.order = [name for name in choices.order if name not in doomed]
        choices.aside = [name for name in choices.aside if name not in doomed]
        choices.names = {given: name for given, name in choices.names.items() if name not in doomed}
        if draft.default in doomed:
            draft.default, choices.marked = _newest(house, kept, choices), None


def _newest(house: Wheelhouse, entries: list[Entry], choices: Choices) -> str | None:
    places = {name: place for place, name in enumerate(choices.order)}
    good = (e for e in entries if e.name not in choices.aside and not e.failed)
    usable = [e for e in good if not fault_of(house, e)]
    ranks = {e.name: (places.get(e.name, -1), e.manifest.sealed) for e in usable if e.manifest}
    return max(ranks, key=ranks.__getitem__, default=None)
