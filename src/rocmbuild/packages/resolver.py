"""Resolve and pin the public packages, given the vendor's packages or a finished build's."""

import functools
import re
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import replace
from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from rocmbuild import files
from rocmbuild.credentials import redact, without_credentials
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.packages import pins, torch
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.torch import Closure
from rocmbuild.packages.uv import Python, Unresolvable
from rocmbuild.wheels import write

OWN_PACKAGES = ("vllm", "torch", "torchvision", "amdsmi", "flash-attn", *torch.TRITONS)
# What a CUDA torch brings. Pure-Python tools such as nvidia-ml-py are harmless.
_CUDA = re.compile(r"nvidia-(?!ml-py).*|cuda-(toolkit|bindings|python)")


def is_cuda_package(name: str) -> bool:
    return bool(_CUDA.fullmatch(canonicalize_name(name)))


def refuse_cuda(found: Sequence[Pin]) -> None:
    if cuda := [pin.name for pin in found if is_cuda_package(pin.name)]:
        raise FetchError(
            f"The packages asked for need CUDA's: {', '.join(cuda)}.",
            "Leave out the --with package that needs them, and check that --torch-index is"
            " an index of ROCm builds.",
        )


def without_extras(text: str, extras: Collection[str]) -> str:
    """Return the requirement `text` less the `extras`, which are written `package[extra]`."""
    requirement = Requirement(text)
    kept = {extra for extra in requirement.extras if _spelt(requirement, extra) not in extras}
    if kept == requirement.extras:
        return text
    requirement.extras = kept
    return str(requirement)


class Resolver(Struct, dict=True):
    closure: Closure
    as_of: str | None
    """Packages uploaded after this date are left out."""
    ours: Sequence[str] = ()
    """Vendor names for which rocmbuild makes the wheel later."""
    prefer: Sequence[Pin] = ()
    """Versions to keep wherever the requirements allow."""
    without: Sequence[str] = ()
    """Packages to leave out, whatever requires them."""

    @functools.cached_property
    def _vendor_names(self) -> set[str]:
        return {*torch.KNOWN_NAMES, *filter(self.closure.owns, self.closure.index.projects())}

    def resolve(self, requirements: Sequence[str], undated: Sequence[str] = ()) -> list[Pin]:
        """Return the pins for `requirements` and `undated`. `as_of` doesn't apply to `undated`."""
        closure = self.closure
        public = []
        for requirement in map(Requirement, (*requirements, *undated)):
            if closure.owns(requirement.name) and requirement.name not in self.ours:
                closure.add(requirement)
            # Vendor packages too, so that uv checks each version and follows each extra.
            public.append(closure.fetcher.checked(str(requirement)))
        while True:
            found = self._compile(public, undated)
            reached = {pin.name for pin in found if closure.owns(pin.name)}
            if not (missing := reached - {*self.ours, *torch.TRITONS}):
                break
            for name in sorted(missing):
                closure.add(Requirement(name))
        refuse_cuda(found)
        chosen = [hashed(pin, closure.fetcher) for pin in found if pin.name not in reached]
        return sorted([*chosen, *(t.pin for t in closure.taken.values())], key=lambda p: p.name)

    def resolve_available(
        self, requirements: Sequence[str], undated: Sequence[str], essential: Collection[str]
    ) -> tuple[list[Pin], list[str]]:
        """Return the pins as `resolve` does, and the extras of `requirements` that had to go.

        An extra goes only if it isn't `essential`, and the index can't resolve it even on its own.
        A conflict between packages, or a request that fails, is therefore still an error.
        """
        optional = {
            _spelt(requirement, extra)
            for requirement in map(Requirement, requirements)
            for extra in requirement.extras
            if not self.closure.owns(requirement.name)
        }.difference(essential)

        def resolve_without(extras: Collection[str]) -> list[Pin]:
            return self.resolve([without_extras(text, extras) for text in requirements], undated)

        try:
            return resolve_without(()), []
        except Unresolvable:
            if not optional:
                raise
        versions = {pin.name: pin.version for pin in resolve_without(optional)}
        lacking = [
            extra
            for extra in sorted(optional)
            if (version := versions.get(extra.partition("[")[0]))
            and not self._resolves(f"{extra}=={version}", undated)
        ]
        return resolve_without(lacking), lacking

    def _resolves(self, requirement: str, undated: Sequence[str]) -> bool:
        try:
            self._compile([requirement], undated)
        except Unresolvable:
            return False
        return True

    def _compile(self, public: list[str], undated: Sequence[str]) -> list[Pin]:
        closure, uv = self.closure, self.closure.fetcher.uv
        barred = self._vendor_names - closure.taken.keys()
        # An empty wheel overrides each vendor name that we don't have yet. If one turns up in the
        # result it is needed, and uv never got to ask the public index for it.
        overrides = uv.scratch / "overrides.txt"
        empties = {name: write.make(uv.scratch / "empty", name, "0") for name in sorted(barred)}
        overrides.write_text("".join(f"{n} @ {wheel.as_uri()}\n" for n, wheel in empties.items()))
        wanted = [*public, *(taken.requirement for taken in closure.taken.values())]
        options = ["--overrides", str(overrides)]
        if self.without:
            (uv.scratch / "excludes.txt").write_text("\n".join(self.without))
            options += ["--excludes", str(uv.scratch / "excludes.txt")]
        dated = [f"--exclude-newer={self.as_of}"] if self.as_of else []
        dated += [f"--exclude-newer-package={Requirement(r).name}=false" for r in undated if dated]
        try:
            lock = uv.resolve(closure.python, wanted, [*options, *dated], self.prefer)
        except Unresolvable as error:
            if not (dated and error.lacks_dates):
                _suggest_without(error)
                raise
            uv.task.note(
                f"Your index gives no upload dates, so packages newer than {self.as_of} are used.",
                warning=True,
            )
            self.as_of = None
            return self._compile(public, undated)
        return pins.from_pylock(lock, closure.python.version, ignore=closure.taken)


def hashed(pin: Pin, fetcher: Fetcher) -> Pin:
    """Return `pin` with an address and a hash, which an index or a local file may have lacked."""
    if pin.path:
        file = pin.path.resolve()
        url = fetcher.sources.get(file) or file.as_uri()
        return replace(pin, url=url, path=None, sha256=files.sha256(file))
    return pin if pin.sha256 else replace(pin, sha256=fetcher.downloads.fetch(pin.url).parent.name)


def check_extras(requirements: Sequence[str]) -> None:
    """Raise an error for any requirement that --with can't add."""
    for text in requirements:
        try:
            name = Requirement(text).name.lower().replace("_", "-")
        except InvalidRequirement:
            raise UsageError(
                f"--with {text} is not a requirement.", "Write one, as in --with 'soundfile>=0.12'."
            ) from None
        if redact(plain := without_credentials(text)) != plain:
            raise UsageError(
                f"--with {text} has a secret in its address, which the lock would keep.",
                "Put the login in ~/.netrc, or download the file and name that.",
            )
        if name in OWN_PACKAGES:
            raise UsageError(
                f"--with can't replace {name}, which is part of the build.",
                "See --vllm, --torch, --triton and --flash-attn.",
            )


def resolve_extras(
    fetcher: Fetcher, python: Python, have: Sequence[Pin], requirements: Sequence[str]
) -> list[Pin]:
    """Return the packages that `requirements` need besides those in `have`."""
    scratch, names = fetcher.uv.scratch, {pin.name for pin in have}

    def empty(name: str, version: str) -> str:
        # An empty wheel replaces a vendor package, so that uv never asks the public index for it.
        return write.make(scratch / "empty", name, version).as_uri()

    def held(pin: Pin) -> str:
        if pin.vendor:
            return f"{pin.name} @ {empty(pin.name, pin.version)}"
        (pin,) = fetcher.installable([pin], python)
        return f"{pin.name} @ {pin.path.as_uri() if pin.path else pin.url}"

    absent = sorted(set(torch.KNOWN_NAMES) - names)
    (scratch / "held.txt").write_text("".join(f"{held(pin)}\n" for pin in have))
    (scratch / "absent.txt").write_text("".join(f"{n} @ {empty(n, '0')}\n" for n in absent))
    options = ["--constraints", scratch / "held.txt", "--overrides", scratch / "absent.txt"]
    lock = fetcher.uv.resolve(python, map(fetcher.checked, requirements), list(map(str, options)))
    found = pins.from_pylock(lock, python.version, ignore=names)
    refuse_cuda(found)
    if vendors := [pin.name for pin in found if torch.is_vendors(pin.name)]:
        raise FetchError(
            f"--with needs {', '.join(vendors)}, which only the vendor's index may give.",
            "Give the same --with to rocmbuild all, and install that build.",
        )
    return [hashed(pin, fetcher) for pin in found]


def _spelt(requirement: Requirement, extra: str) -> str:
    return f"{canonicalize_name(requirement.name)}[{canonicalize_name(extra)}]"


def _suggest_without(error: Unresolvable) -> None:
    """Suggest --without in the error's fix, if the index lacks one particular package."""
    if (name := error.package) and name != "transformers" and not torch.is_vendors(name):
        error.fix = (
            f"If you don't need {name}, pass --without {name}, or put"
            f' without = ["{name}"] in rocmbuild.toml. {error.fix}'
        )
