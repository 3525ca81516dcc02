"""Choose torch and torchvision from an index: a release, a nightly or an exact version."""

import re
from collections.abc import Iterator

from msgspec import Struct
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from rocmbuild.errors import FetchError
from rocmbuild.packages.fetcher import Supply
from rocmbuild.packages.index import Index
from rocmbuild.packages.uv import Python
from rocmbuild.packages.vendor import night_of
from rocmbuild.wheels import metadata


class TorchWanted(Struct, frozen=True):
    which: str
    """release, nightly, or a version."""
    rocm: str
    torch: str
    torchvision: str
    index: str
    release_index: str | None
    """The index to fall back to when no nightly is left."""
    nightlies_ended: str | None = None
    """The day of the last nightly, if `index` has nightlies and gets no new ones."""


class TorchPair(Struct, frozen=True):
    index: Index
    torch: Version
    torchvision: Version


def choose(wanted: TorchWanted, supply: Supply, python: Python) -> TorchPair:
    index = supply.index(wanted.index)
    if ended := wanted.nightlies_ended:
        supply.uv.task.note(f"{index.url} has had no new nightly since {ended}.", warning=True)
    try:
        pair = next(_pairs(wanted, wanted.which, index, supply, python), None)
    except FetchError:
        if not ended:
            raise
        pair = None  # The vendor may delete such an index at any time.
    if not pair and wanted.which == "nightly" and wanted.release_index:
        releases = supply.index(wanted.release_index)
        if pair := next(_pairs(wanted, "release", releases, supply, python), None):
            supply.uv.task.note(
                f"{index.url} has no torch {wanted.torch} nightly left. Taking the closest, the"
                f" release {pair.torch}.",
                warning=True,
            )
    if pair:
        return pair
    if not (index.projects() or index.releases("torch", python.version)):
        raise FetchError(
            f"{index.url} shows no packages at all: it refuses this network, or isn't an index.",
            "AMD's hosts answer 403 to some networks. Try another network or a proxy, or pass"
            " --torch-index with a mirror.",
        )
    there = [str(version) for version in index.releases("torch", python.version)][-5:]
    what = wanted.which if wanted.which[0].isdigit() else f"{wanted.torch} {wanted.which}"
    raise FetchError(
        f"{index.url} has no torch {what} for ROCm {wanted.rocm} and Python {python.version} with"
        f" a torchvision that goes with it. Its newest are: {', '.join(there) or 'none'}.",
        "Choose another --torch, --rocm or --python, or pass --torch-index. Nightlies are deleted"
        " after some weeks.",
    )


def _pairs(
    wanted: TorchWanted, which: str, index: Index, supply: Supply, python: Python
) -> Iterator[TorchPair]:
    """Yield the matching pairs of torch and torchvision, newest first."""

    def ours(version: Version, series: str) -> bool:
        for_rocm = re.match(rf"rocm{re.escape(wanted.rocm)}(?!\d)", version.local or "")
        return bool(for_rocm) and f"{version.major}.{version.minor}" == series

    def asked_for(version: Version) -> bool:
        if which in ("release", "nightly"):
            return bool(night_of(version)) == (which == "nightly")
        exact = SpecifierSet(f"=={which}").contains(version, prereleases=True)
        return exact and night_of(version) == night_of(which)

    torches = [v for v in index.releases("torch", python.version) if ours(v, wanted.torch)]
    visions = index.releases("torchvision", python.version) if torches else {}
    for torch in sorted(filter(asked_for, torches), key=lambda v: (night_of(v) or "", v))[::-1]:
        same = [v for v in visions if v.local == torch.local and night_of(v) == night_of(torch)]
        for vision in reversed([v for v in same if ours(v, wanted.torchvision)]):
            # Some nights' torchvision was built against the torch of the night before.
            needs = metadata.requirements(supply.wheel(visions[vision], python), python.version)
            if all(n.specifier.contains(torch, True) for n in needs if n.name == "torch"):
                yield TorchPair(index, torch, vision)
