"""The speed-ups: optional patches that only shorten the compile, and are applied last.

An omission is a speed-up that leaves out kernels which vLLM can't call on the build's targets.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct

from rocmbuild import files, stored
from rocmbuild.errors import PatchError
from rocmbuild.kernels import reach
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.shipped import catalogue
from rocmbuild.sources import patches
from rocmbuild.sources.patches import Patch


class Omission(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    kernels: str
    targets: str
    word: str
    names: str
    places: dict[str, tuple[str, ...]]
    """The reviewed digests of each place in the source that could reach the kernels."""
    optional_places: tuple[str, ...] = ()
    """The places that only some of the reviewed sources have."""
    compiled_for: str | None = None
    """The one target for which vLLM compiles these kernels, if there is only one."""


class SpeedUp(Struct, frozen=True):
    patch: Patch
    omission: Omission | None
    is_expected: bool = True
    """Whether the patch was made for this version, so that the user is told if it is off."""


@functools.cache
def omissions() -> dict[str, Omission]:
    """Return the omissions (kernels that a patch leaves out), by the name of their patch."""
    return msgspec.convert(catalogue("omissions"), dict[str, Omission])


def wanted(version: str, settings: Settings, archs: Sequence[str]) -> list[SpeedUp]:
    """Return the speed-ups to try on a source of that version.

    An omission is tried on every version, since its guard judges the source itself.
    """
    if settings.stock or settings.editable:
        return []

    def allowed(omission: Omission) -> bool:
        everywhere = all(re.fullmatch(omission.targets, arch) for arch in archs)
        return everywhere and omission.compiled_for in (None, *archs) and not settings.all_kernels

    known = omissions()
    every = patches.built_in("speed")
    found = (SpeedUp(patch, known.get(patch.name), patch.fits(version)) for patch in every)
    return [one for one in found if (allowed(one.omission) if one.omission else one.is_expected)]


def apply(
    task: Task,
    scratch: Path,
    speed_ups: Sequence[SpeedUp],
    tree: Path,
    pristine: Path | None = None,
    patched: Collection[str] = (),
) -> list[SpeedUp]:
    """Apply the speed-ups that are safe for `tree`, and return the ones that were applied.

    All are checked first, so that no check sees another speed-up's edits. `tree` differs from the
    unpatched copy `pristine`, if there is one, in the files `patched`.
    """
    applied = []
    speed_ups = [
        one
        for one in speed_ups
        if one.is_expected or (one.omission and has_its_files(one.omission, tree))
    ]
    guard = Guard(tree, pristine, patched)
    doubts = [one.omission and guard.doubt_of(one.omission) for one in speed_ups]
    for one, doubt in zip(speed_ups, doubts, strict=True):
        if not doubt:
            try:
                patches.apply(task, one.patch, tree, scratch)
                applied.append(one)
                continue
            except PatchError:
                doubt = "it doesn't fit this source with its patches"
        name = one.patch.name.removesuffix(".patch")
        if one.is_expected:
            task.note(f"The speed-up {name} is off, so this takes longer: {doubt}.", warning=True)
    return applied


class Guard:
    """Checks whether omissions are safe for `tree`. It differs from `pristine` in `patched`."""

    def __init__(self, tree: Path, pristine: Path | None, patched: Collection[str]) -> None:
        self._own = reach.Code(tree, patched if pristine else None)
        self._pristine, self._patched = pristine and reach.Code(pristine), patched

    def doubt_of(self, omission: Omission) -> str | None:
        """Return why the kernels of `omission` might be reachable."""
        seen = self._own.places(omission.word, omission.names)
        remembered = _remembered_places(omission, self._pristine) if self._pristine else {}
        for place, digest in remembered.items():
            if place.partition(":")[0] not in self._patched:
                seen[place] = digest
        if changed := unreviewed(omission, seen):
            return f"{', '.join(changed[:3])} changed, and may now reach those kernels"
        return None


def unreviewed(omission: Omission, seen: Mapping[str, str]) -> list[str]:
    """Return the places that have a new digest in `seen`, and those that are gone from it."""
    new = {place for place, digest in seen.items() if digest not in omission.places.get(place, ())}
    return sorted(new | (omission.places.keys() - seen.keys() - set(omission.optional_places)))


def has_its_files(omission: Omission, tree: Path) -> bool:
    """Return whether `tree` has the files that the omission requires.

    This quick test rules out most omissions for other versions without reading `tree`.
    """
    required = omission.places.keys() - set(omission.optional_places)
    return all((tree / place.partition(":")[0]).exists() for place in required)


def _remembered_places(omission: Omission, pristine: reach.Code) -> dict[str, str]:
    """Return the omission's places in an unpacked sdist, cached since a search takes seconds."""
    key = files.digest([omission.word, omission.names, files.sha256(Path(reach.__file__))])
    file = pristine.tree.with_name(f"places-{key}.json")
    if (places := stored.recall(file, dict[str, str], None)) is None:
        files.write_json(file, places := pristine.places(omission.word, omission.names))
    return places
