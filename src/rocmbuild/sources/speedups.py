"""Patches that only make the compile shorter. They go on last, and none is needed."""

import re
import tomllib
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec import Struct

from rocmbuild.errors import PatchError
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.shipped import shipped
from rocmbuild.sources import patches, reach
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks.catalogue import Release


class Omission(Struct, frozen=True, forbid_unknown_fields=True):
    kernels: str
    targets: str
    word: str
    names: str
    places: dict[str, dict[str, str]]


@dataclass(frozen=True)
class SpeedUp:
    patch: Patch
    omission: Omission | None


def omissions() -> dict[str, Omission]:
    """By the name of their patch."""
    table = tomllib.loads((shipped("build") / "catalogue/omissions.toml").read_text())
    return msgspec.convert(table, dict[str, Omission])


def wanted(release: Release | None, settings: Settings, archs: Sequence[str]) -> list[SpeedUp]:
    """Return the speed-ups for a build. A source that is no release gets none."""
    known = omissions()
    if settings.stock or release is None:
        return []

    def allowed(omission: Omission) -> bool:
        everywhere = all(re.fullmatch(omission.targets, arch) for arch in archs)
        return everywhere and not settings.all_kernels and release.version in omission.places

    # A release of the user's own may bear a number that we know, and be another source.
    if any(table.get("version") == release.version for table in settings.release):
        return []
    found = (SpeedUp(patch, known.get(patch.name)) for patch in patches.built_in("speed/*"))
    return [
        one
        for one in found
        if one.patch.fits(release.version) and (not one.omission or allowed(one.omission))
    ]


def apply(
    task: Task,
    scratch: Path,
    speed_ups: Sequence[SpeedUp],
    tree: Path,
    version: str,
    patched: Collection[str] | None = None,
) -> list[SpeedUp]:
    """Those that were applied. All are judged first, so that none sees another's edits.

    `patched` names the files in which `tree` differs from the release. The rest were reviewed as
    they are, so they aren't read again.
    """
    applied = []
    for one, doubt in [(one, doubt_of(one.omission, tree, version, patched)) for one in speed_ups]:
        if not doubt:
            try:
                patches.apply(task, one.patch, tree, scratch)
                applied.append(one)
                continue
            except PatchError:
                doubt = "it doesn't fit on top of your patches"
        name = one.patch.name.removesuffix(".patch")
        task.note(f"The speed-up {name} is off, so this takes longer: {doubt}.", warning=True)
    return applied


def doubt_of(
    omission: Omission | None, tree: Path, version: str, patched: Collection[str] | None
) -> str | None:
    if omission is None:
        return None
    seen = reach.places(tree, omission.word, omission.names, patched)
    reviewed = {
        place: digest
        for place, digest in omission.places[version].items()
        if patched is None or place.partition(":")[0] in patched
    }
    if changed := sorted({place for place, _ in seen.items() ^ reviewed.items()}):
        return f"{', '.join(changed[:3])} changed, and may now reach those kernels"
    return None
