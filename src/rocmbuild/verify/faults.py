"""The catalogue of known faults: vLLM's own faults, which the built-in patches fix."""

import functools
import re
from fnmatch import fnmatchcase
from typing import Literal

import msgspec

from rocmbuild.shipped import catalogue
from rocmbuild.stacks.catalogue import CatalogueEntry, is_among

Kind = Literal["crash", "killed", "prompt", "placeholders", "numbers", "nan", "infinity", "other"]


class Symptom(msgspec.Struct, frozen=True):
    """What a check saw, apart from the words in which the user is told."""

    kind: Kind = "other"
    case: str = ""
    """The label of a kernel test's case, the name of a twin's scene, or an image's size."""
    said: str = ""
    """The error that vLLM, a library or the GPU's run time gave."""


NO_SYMPTOM = Symptom()


class Sign(CatalogueEntry, frozen=True):
    """The symptoms that meet every condition. A condition that is left out always holds."""

    kinds: tuple[Kind, ...] = ()
    cases: tuple[str, ...] = ()
    said: str = ""
    """A regular expression."""

    def fits(self, symptom: Symptom) -> bool:
        return (
            (not self.kinds or symptom.kind in self.kinds)
            and (not self.cases or symptom.case in self.cases)
            and bool(re.search(self.said, symptom.said))
        )


class Models(CatalogueEntry, frozen=True):
    """The models that meet every condition. A condition that is left out always holds."""

    architectures: tuple[str, ...] = ()
    quantizations: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()
    experts: tuple[int, int] | None = None
    hidden_size: tuple[int, int] | None = None


class Fault(CatalogueEntry, frozen=True):
    name: str
    vllm: str
    patches: tuple[str, ...]
    effect: str
    shows: dict[str, tuple[Sign, ...]]
    """For each pattern of tests' names, the signs of the fault, of which one is enough."""
    spoils: Models
    unless: dict[str, tuple[str | bool, ...]] = msgspec.field(default_factory=dict)
    """The flags and variables, with their values, under which a server avoids the fault."""


class _Catalogue(CatalogueEntry, frozen=True):
    lack_of_memory: tuple[str, ...]
    too_much_memory: tuple[str, ...]
    fault: tuple[Fault, ...]


def load() -> dict[str, Fault]:
    return {fault.name: fault for fault in _catalogue().fault}


def of_release(version: str) -> frozenset[str]:
    """Return the names of the faults that this version of vLLM has without the built-in patches."""
    return frozenset(name for name, fault in load().items() if is_among(version, fault.vllm))


def behind(test: str, symptom: Symptom) -> Fault | None:
    """Return the known fault that shows as this symptom of `test`, if there is one."""
    for fault in load().values():
        for tests, signs in fault.shows.items():
            if fnmatchcase(test, tests) and any(sign.fits(symptom) for sign in signs):
                return fault
    return None


def is_lack_of_memory(symptom: Symptom) -> bool:
    def has(patterns: tuple[str, ...]) -> bool:
        return any(re.search(pattern, symptom.said) for pattern in patterns)

    lacks = symptom.kind == "killed" or has(_catalogue().lack_of_memory)
    return lacks and not has(_catalogue().too_much_memory)


@functools.cache
def _catalogue() -> _Catalogue:
    return msgspec.convert(catalogue("faults"), _Catalogue)
