"""Patches that only make the compile shorter. They go on last, and none is needed."""

import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from rocmbuild import files
from rocmbuild.errors import PatchError
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.shipped import shipped
from rocmbuild.sources import patches, reach
from rocmbuild.sources.patches import Patch


class Omission(Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    kernels: str
    targets: str
    word: str
    names: str
    places: dict[str, tuple[str, ...]]
    """The reviewed digests of each place."""
    optional_places: tuple[str, ...] = ()
    """The places that only some of the reviewed sources have."""


@dataclass(frozen=True)
class SpeedUp:
    patch: Patch
    omission: Omission | None


def omissions() -> dict[str, Omission]:
    """By the name of their patch."""
    table = tomllib.loads((shipped("build") / "catalogue/omissions.toml").read_text())
    return msgspec.convert(table, dict[str, Omission])


def wanted(version: str, settings: Settings, archs: Sequence[str]) -> list[SpeedUp]:
    """Return the speed-ups to try on a source of that version."""
    if settings.stock or settings.editable:
        return []

    def allowed(omission: Omission) -> bool:
        everywhere = all(re.fullmatch(omission.targets, arch) for arch in archs)
        return everywhere and not settings.all_kernels

    known = omissions()
    found = (SpeedUp(patch, known.get(patch.name)) for patch in patches.built_in("speed"))
    return [
        one
        for one in found
        if one.patch.fits(version) and (not one.omission or allowed(one.omission))
    ]


def apply(
    task: Task,
    scratch: Path,
    speed_ups: Sequence[SpeedUp],
    tree: Path,
    pristine: Path | None = None,
    patched: Collection[str] = (),
) -> list[SpeedUp]:
    """Return those that were applied. All are judged first, so that none sees another's edits.

    `tree` differs from the lasting tree `pristine`, if there is one, in the files `patched`.
    """
    applied = []
    doubts = [one.omission and doubt_of(one.omission, tree, pristine, patched) for one in speed_ups]
    for one, doubt in zip(speed_ups, doubts, strict=True):
        if not doubt:
            try:
                patches.apply(task, one.patch, tree, scratch)
                applied.append(one)
                continue
            except PatchError:
                doubt = "it doesn't fit this source with its patches"
        name = one.patch.name.removesuffix(".patch")
        task.note(f"The speed-up {name} is off, so this takes longer: {doubt}.", warning=True)
    return applied


def doubt_of(
    omission: Omission, tree: Path, pristine: Path | None = None, patched: Collection[str] = ()
) -> str | None:
    """Return why the kernels of `omission` might be reachable in `tree`."""
    seen = reach.places(tree, omission.word, omission.names, patched if pristine else None)
    if pristine:
        untouched = _remembered_places(omission, pristine).items()
        seen |= {
            place: digest for place, digest in untouched if place.partition(":")[0] not in patched
        }
    new = {place for place, digest in seen.items() if digest not in omission.places.get(place, ())}
    gone = omission.places.keys() - seen.keys() - set(omission.optional_places)
    if changed := sorted(new | gone):
        return f"{', '.join(changed[:3])} changed, and may now reach those kernels"
    return None


def _remembered_places(omission: Omission, pristine: Path) -> dict[str, str]:
    """Reading a whole tree takes seconds, so an unpacked sdist is read only once."""
    key = files.digest([omission.word, omission.names, files.sha256(Path(reach.__file__))])
    file = pristine.with_name(f"places-{key}.json")
    if not file.exists():
        files.write_json(file, reach.places(pristine, omission.word, omission.names))
    return msgspec.json.decode(file.read_bytes(), type=dict[str, str])
