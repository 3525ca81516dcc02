"""`resolve`: pin every package by version and hash."""

from importlib.metadata import requires
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import files
from rocmbuild.credentials import redact, without_credentials
from rocmbuild.engine import records
from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.errors import RocmbuildError, UsageError
from rocmbuild.host.resources import GIB
from rocmbuild.process import Task
from rocmbuild.sources import pins, torch_choice, vendor
from rocmbuild.sources.resolver import Resolver
from rocmbuild.sources.supply import Supply
from rocmbuild.sources.uv import Python
from rocmbuild.sources.vendor import Closure
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import Resolved, SourceTree
from rocmbuild.wheelhouse.lock import Lock

# FlashAttention's setup.py would fetch this. It is always there, so --flash-attn remakes nothing.
_ALSO_TO_BUILD = ("psutil",)
# Marks beside the lock, for its public run-time packages.
_TO_DOWNLOAD, _FAILED = "to-download", "download-failed"


class Resolve(BuildStage[Resolved]):
    name = "resolve"
    needs = ("source",)
    outcome = Resolved

    def inputs(self) -> Inputs:
        if recipe := self.build.recipe:
            return {"lock": files.digest(recipe.lock), "python": self.settings.python}
        source = self.made[SourceTree]
        return {
            "torch": self._torch_request(),
            "python": self.settings.python,
            "as of": self._as_of(),
            "requirements": dict.fromkeys(
                map(redact, (*self._runtime(), *self.settings.with_)), True
            ),
            "build requirements": dict.fromkeys((*source.build_requirements, *_tools()), True),
        }

    def stale(self, outcome: Resolved) -> str | None:
        if self.settings.upgrade:
            return "--upgrade was given"
        # The lock may name a mirror that is gone.
        return "its downloads failed" if _mark(outcome, _FAILED).exists() else None

    def disk(self) -> int:
        return GIB

    def precheck(self, task: Task) -> None:
        """Try the vendor's index before the source is downloaded, unless a lock may do."""
        stored = records.every(self.build.workspace.records(self.name))
        request = records.plain(self._torch_request())
        locked = any(record.inputs.get("torch") == request for record in stored)
        if not self.build.recipe and (self.settings.upgrade or not locked):
            self.build.supply(task, Path()).index(self.build.torch.index).projects()

    def run(self, job: Job) -> Resolved:
        supply = self.supply(job)
        python = supply.uv.find_python(self.settings.python)
        recipe = self.build.recipe
        if recipe and recipe.settings["python"] != python.version:
            raise UsageError(
                f"The lock is for Python {recipe.settings['python']}, not {python.version}.",
                "Leave out --python.",
            )
        lock = recipe.lock if recipe else self._resolve(supply, python)
        supply.installable((*lock.build, *lock.runtime), python)
        # A lock takes the place of another only once all of it has come.
        if self.settings.offline or (job.out / "pylock.toml").exists():
            _download_public(supply, python, lock)
            for name in (_TO_DOWNLOAD, _FAILED):
                files.remove(job.out / name)
        else:
            files.write(job.out / _TO_DOWNLOAD, "")
        files.write(job.out / "pylock.build.toml", pins.to_pylock(lock.build, python.version))
        files.write(job.out / "pylock.toml", pins.to_pylock(lock.runtime, python.version))
        torch = lock.pin("torch")
        return Resolved(
            summary=f"{len(lock.runtime)} packages, torch {torch and torch.version}",
            files=(job.out / "pylock.toml", python.path),
            python=python,
            lock=lock,
        )

    def has_downloads(self, outcome: Resolved) -> bool:
        return _mark(outcome, _TO_DOWNLOAD).exists()

    def download(self, outcome: Resolved, task: Task, scratch: Path) -> None:
        try:
            _download_public(self.build.supply(task, scratch), outcome.python, outcome.lock)
        except RocmbuildError:
            _mark(outcome, _TO_DOWNLOAD).rename(_mark(outcome, _FAILED))
            raise
        _mark(outcome, _TO_DOWNLOAD).unlink()

    def _resolve(self, supply: Supply, python: Python) -> Lock:
        stack = self.build.choice.stack
        pair = torch_choice.choose(self.build.torch, supply, python)
        devices = [f"device-{arch}" for arch in self.build.archs if stack.device_extras]

        def resolver(*sdk_parts: str) -> Resolver:
            closure = Closure(pair.index, supply, python, pair.torch)
            for name, version in (("torch", pair.torch), ("torchvision", pair.torchvision)):
                closure.add(Requirement(f"{name}[{','.join(devices)}]=={version}"))
            if stack.compiler == "sdk":
                closure.add(Requirement(f"rocm[{','.join((*sdk_parts, *devices))}]"))
            return Resolver(closure, self._as_of(), ours=("amdsmi", *vendor.TRITONS))

        run = resolver("libraries")
        runtime = run.resolve(self._runtime(), self.settings.with_)
        source = self.made[SourceTree]
        build = resolver("libraries", "devel").resolve(source.build_requirements, _tools())
        return Lock(
            *_triton_of(run.closure),
            build=tuple(pin for pin in build if pin.name not in vendor.TRITONS),
            runtime=tuple(runtime),
        )

    def _torch_request(self) -> Inputs:
        wanted, choice = self.build.torch, self.build.choice
        return {
            "which": wanted.which,
            "series": wanted.torch,
            "rocm": wanted.rocm,
            "index": without_credentials(wanted.index),
            # PyTorch's own wheels hold every target, so one lock serves them all.
            "targets": choice.archs if choice.stack.compiler == "sdk" else "any",
        }

    def _runtime(self) -> list[str]:
        wanted = {*self.made[SourceTree].requirements}
        wanted.add(f"transformers{self.build.catalogue.pins.transformers}")
        return sorted(wanted | ({"einops"} if self.settings.flash_attn else set()))

    def _as_of(self) -> str | None:
        # Commits on top of a release's tag, which count as .postN, keep its date.
        version, matching = self.made[SourceTree].version, self.build.catalogue.matching
        release = matching(version) or matching(version.partition(".post")[0])
        date = self.settings.exclude_newer or (release.exclude_newer if release else None)
        return None if date == "none" else date


def _mark(outcome: Resolved, name: str) -> Path:
    return outcome.files[0].with_name(name)


def _download_public(supply: Supply, python: Python, lock: Lock) -> None:
    """Fill uv's cache, which it does only by installing."""
    trial = supply.uv.scratch / "trial"
    supply.uv.make_venv(python, trial)
    supply.uv.sync(python, trial, [pin for pin in lock.runtime if not pin.vendor])


def _tools() -> list[str]:
    """CMake, Ninja and scikit-build-core, as our own `toolchain` extra names them."""
    extra = [line for line in requires("rocmbuild") or () if "toolchain" in line]
    return [*(line.partition(";")[0].strip() for line in extra), *_ALSO_TO_BUILD]


def _triton_of(closure: Closure) -> tuple[str, str]:
    """The name and version under which torch requires Triton."""
    wanted = closure.triton or Requirement("triton==3.6.0")
    name = wanted.name.lower().replace("_", "-")
    if name in closure.taken:
        return name, closure.taken[name].pin.version
    bounds = [Version(bound.version.removesuffix(".*")) for bound in wanted.specifier]
    return name, str(next(iter(wanted.specifier.filter(bounds, prereleases=True)), "3.6.0"))
