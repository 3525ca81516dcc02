"""The catalogue of known faults: vLLM's own faults, which the built-in patches fix."""

import functools
import re
from fnmatch import fnmatchcase

import msgspec

from rocmbuild.shipped import catalogue
from rocmbuild.stacks.catalogue import CatalogueEntry, is_among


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
    shows: dict[str, str]
    """For each pattern of tests' names, a regular expression for the problem that they report."""
    spoils: Models
    unless: dict[str, tuple[str | bool, ...]] = msgspec.field(default_factory=dict)
    """The flags and variables, with their values, under which a server avoids the fault."""

    def shows_as(self, test: str, detail: str) -> bool:
        signs = (sign for tests, sign in self.shows.items() if fnmatchcase(test, tests))
        return any(re.search(sign, detail) for sign in signs)


class _Catalogue(CatalogueEntry, frozen=True):
    lack_of_memory: tuple[str, ...]
    too_much_memory: tuple[str, ...]
    fault: tuple[Fault, ...]


@functools.cache
def _catalogue() -> _Catalogue:
    return msgspec.convert(catalogue("faults"), _Catalogue)


def load() -> dict[str, Fault]:
    return {fault.name: fault for fault in _catalogue().fault}


def of_release(version: str) -> frozenset[str]:
    """Return the names of the faults that this version of vLLM has without the built-in patches."""
    return frozenset(name for name, fault in load().items() if is_among(version, fault.vllm))


def behind(test: str, detail: str) -> Fault | None:
    """Return the known fault that shows as this problem of `test`, if there is one."""
    return next((fault for fault in load().values() if fault.shows_as(test, detail)), None)


def is_lack_of_memory(detail: str) -> bool:
    def has(signs: tuple[str, ...]) -> bool:
        return any(re.search(sign, detail) for sign in signs)

    return has(_catalogue().lack_of_memory) and not has(_catalogue().too_much_memory)
