"""The environment that verify checks, and what is expected of it."""

from collections.abc import Collection
from pathlib import Path

from msgspec import Struct

from rocmbuild.checks import Check, Verdict
from rocmbuild.sources import patches
from rocmbuild.stacks.releases import Release
from rocmbuild.verify.probing import Prober
from rocmbuild.wheels import modules
from rocmbuild.wheels.label import Label
from rocmbuild.wheels.modules import Modules

REBUILD = "Build again with rocmbuild all, which replaces what is damaged."


class Installed(Struct, frozen=True):
    versions: dict[str, str]
    triton_owners: tuple[str, ...]
    vllm_info: Path | None
    vllm_folder: Path | None


class TorchBuild(Struct, frozen=True):
    version: str
    hip: str | None
    rocm: str | None
    archs: tuple[str, ...]
    printed: str
    vision_error: str | None


class Subject(Struct, frozen=True):
    prober: Prober
    installed: Installed
    package: Path
    """vLLM's folder."""
    wheel: Path | None
    label: Label | None
    release: Release | None
    archs: tuple[str, ...]
    models: tuple[str, ...]

    @property
    def listed_modules(self) -> Modules | None:
        return modules.installed(self.installed.vllm_info or self.package)

    @property
    def patched(self) -> bool:
        """Whether this is a release that rocmbuild built with its built-in patches."""
        return bool(self.label and not self.label.flavour)

    @property
    def has_every_fix(self) -> bool:
        """Whether the wheel has all current patches. An older rocmbuild's wheel may lack some."""
        listing = (self.installed.vllm_info or self.package) / patches.LIST_IN_WHEEL
        held = listing.read_text().splitlines() if listing.exists() else []
        version = self.installed.versions["vllm"]
        return self.patched and all(p.name in held for p in patches.built_in() if p.fits(version))


def required_modules(
    listed: Modules | None, release: Release | None, present: Collection[str], *, ours: bool
) -> Modules:
    """Return the modules to require: those in the wheel's own list, or else in its release's."""
    if listed and listed.hip:
        return listed
    if release and release.hip_modules:
        return Modules(release.hip_modules, release.host_modules if ours else ())
    return modules.of_any_version(present)


class Findings:
    """The problems that one check found. The worst problem decides the check's status."""

    def __init__(self, rung: str) -> None:
        self._name = rung
        self._found: list[Check] = []

    def add(self, status: Verdict, detail: str, fix: str = "") -> None:
        self._found.append(Check(self._name, status, detail, fix))

    def add_known_fault(self, detail: str, patched: bool) -> None:
        """Add a fault that a built-in patch fixes. It is only a warning in an unpatched wheel."""
        if patched:
            self.add("fail", detail, REBUILD)
        else:
            self.add("warn", detail, "This fault is vLLM's own. rocmbuild all patches it.")

    def check(self, if_good: str) -> Check:
        found = sorted(self._found, key=lambda check: check.status != "fail")
        if not found:
            return Check(self._name, "ok", if_good)
        details = [check.detail for check in found]
        more = [f"and {len(details) - 5} more"] if len(details) > 5 else []
        return Check(self._name, found[0].status, "; ".join(details[:5] + more), found[0].fix)
