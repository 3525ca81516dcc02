"""Choose torch, and take it and the packages that come with it from the vendor's index only.

rocmbuild follows the requirements among these packages itself, and then hands uv the files. The
packages have to be from the same nightly, the indexes give no hash for some, and the public index
has strangers' uploads under the same names.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from rocmbuild.errors import FetchError
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.index import Index
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.wheels import metadata, write

TRITONS = ("triton", "triton-rocm", "pytorch-triton-rocm")
KNOWN_NAMES = (
    *("torch", "torchvision", "torchaudio", "amdsmi", *TRITONS),
    *("rocm", "rocm-sdk-core", "rocm-sdk-devel", "rocm-sdk-libraries"),
)
# rocm-bootstrap is the one that AMD itself publishes on the public index.
_OTHER_NAMES = re.compile(r"rocm-(?!bootstrap$).+|amd-torch.*")


def is_vendors(name: str) -> bool:
    name = canonicalize_name(name)
    return name in KNOWN_NAMES or bool(_OTHER_NAMES.fullmatch(name))


def night_of(version: Version | str) -> str | None:
    """Return a nightly's date, or None. PyTorch writes it as .dev20260206, AMD as a20260425."""
    match = re.search(r"(?:\.dev|\da)(20\d{6})", str(version))
    return match[1] if match else None


def triton_alias(folder: Path, name: str, version: str) -> Path:
    """Write an empty `triton` wheel that depends on `name`, and return its path.

    xgrammar requires `triton`, and the real package would overwrite `name`.
    """
    return write.make(
        folder,
        "triton",
        f"{Version(version).public}+rocm.alias",
        requires=[f"{name}=={version}"],
        summary=f"Stands for {name}, so that nothing installs a second Triton",
    )


class Taken(Struct):
    pin: Pin
    wheel: Path
    extras: set[str] = set()

    @property
    def requirement(self) -> str:
        extras = f"[{','.join(sorted(self.extras))}]" if self.extras else ""
        return f"{self.pin.name}{extras} @ {self.wheel.as_uri()}"


class Closure(Struct):
    """The vendor's packages that some requirements lead to."""

    index: Index
    fetcher: Fetcher
    python: Python
    anchor: Version
    """The version of torch. The other packages have to share its nightly date and ROCm."""
    owns: Callable[[str], bool] = is_vendors
    taken: dict[str, Taken] = {}
    triton: Requirement | None = None
    """The Triton that torch requires, whether or not the index has it."""

    def add(self, requirement: Requirement) -> None:
        name = canonicalize_name(requirement.name)
        if name in TRITONS:
            self.triton = self.triton or requirement
        first = name not in self.taken
        if first:
            pin = self._choose(name, requirement)
            if pin is None:
                if name in TRITONS:
                    return  # The triton stage builds it.
                raise FetchError(
                    f"{self.index.url} has no {requirement} for Python {self.python.version}"
                    f" that goes with {self.anchor}.",
                    "Try another --python or --torch, or pass --torch-index with a full mirror.",
                )
            file = self.index.downloads.fetch(pin.url, pin.sha256)
            pin = Pin(pin.name, pin.version, file.parent.name, pin.url, vendor=True)
            wheel = self.fetcher.wheel(pin, self.python)
            self.taken[name] = Taken(pin, wheel)
        taken = self.taken[name]
        extras = self._provided(taken, requirement.extras) - taken.extras
        taken.extras |= extras
        if first or extras:
            for needed in metadata.requirements(taken.wheel, self.python.version, taken.extras):
                if self.owns(needed.name):
                    self.add(needed)

    def _choose(self, name: str, requirement: Requirement) -> Pin | None:
        releases = self.index.releases(name, self.python.version)
        fitting = [
            version
            for version in requirement.specifier.filter(releases, prereleases=True)
            if night_of(version) in (None, night_of(self.anchor)) or "==" in str(requirement)
        ]

        def closeness(version: Version) -> tuple[bool, bool, Version]:
            same_night = night_of(version) == night_of(self.anchor)
            return same_night, version.local == self.anchor.local, version

        return releases[max(fitting, key=closeness)] if fitting else None

    def _provided(self, taken: Taken, extras: Iterable[str]) -> set[str]:
        provided = metadata.extras(taken.wheel)
        lacking = sorted(set(extras) - provided)
        # A package with no device extras at all has its GPU code built in.
        if lacking and any(extra.startswith("device-") for extra in provided):
            raise FetchError(
                f"{taken.pin.name} {taken.pin.version} has no {', '.join(lacking)}.",
                "Choose another --rocm for this GPU.",
            )
        return set(extras) & provided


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


def choose_torch(wanted: TorchWanted, fetcher: Fetcher, python: Python) -> TorchPair:
    index = fetcher.index(wanted.index)
    if ended := wanted.nightlies_ended:
        fetcher.uv.task.note(f"{index.url} has had no new nightly since {ended}.", warning=True)
    try:
        pair = next(_pairs(wanted, wanted.which, index, fetcher, python), None)
    except FetchError:
        if not ended:
            raise
        pair = None  # The vendor may delete such an index at any time.
    if not pair and wanted.which == "nightly" and wanted.release_index:
        releases = fetcher.index(wanted.release_index)
        if pair := next(_pairs(wanted, "release", releases, fetcher, python), None):
            fetcher.uv.task.note(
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
    wanted: TorchWanted, which: str, index: Index, fetcher: Fetcher, python: Python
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
            needs = metadata.requirements(fetcher.wheel(visions[vision], python), python.version)
            if all(n.specifier.contains(torch, True) for n in needs if n.name == "torch"):
                yield TorchPair(index, torch, vision)
