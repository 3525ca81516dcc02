"""`torch`: install ROCm's torch, and check that it matches the compiler."""

from concurrent import futures
from pathlib import Path

from rocmbuild import files
from rocmbuild.compile import toolchain
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.errors import CheckError, HostError
from rocmbuild.host.resources import nearest_existing
from rocmbuild.host.view import HostView
from rocmbuild.packages import integrity, pins
from rocmbuild.packages.download import require_disk
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.pipeline.outcomes import BuildVenv, Compilers, Resolved
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.stacks import layouts
from rocmbuild.stacks.layouts import Rocm
from rocmbuild.verify.checked_environment import TorchBuild
from rocmbuild.verify.imports import torch_faults
from rocmbuild.verify.prober import Prober
from rocmbuild.wheels import metadata

# `rocm-sdk init` unpacks the compiler and the headers into this folder of the environment.
_UNPACKED_SDK = "lib/*/site-packages/_rocm_sdk_devel"
_OTHER_TORCH = "Choose another --torch or --rocm, and check --torch-index."


class _Inputs(Inputs, frozen=True):
    venv: Keyed[Path]
    python: Python
    packages: Keyed[tuple[Pin, ...]]
    targets: tuple[str, ...]
    rocm: Rocm | None
    """None for AMD's pip SDK, which is among the packages."""
    sdk_family: str | None
    host_programs: dict[str, Path]
    rocmbuild: str


class Torch(BuildStage[_Inputs, Compilers]):
    name = "torch"
    needs = ("resolve", "venv")
    outcome = Compilers

    def inputs(self) -> _Inputs:
        resolved, venv = self.made[Resolved], self.made[BuildVenv].venv
        return _Inputs(
            venv=Keyed(venv, f"{venv.name} ({files.stamp(venv / 'complete')})"),
            python=resolved.python,
            packages=Keyed(resolved.lock.build, pins.identities(resolved.lock.build)),
            targets=self.request.archs,
            rocm=self.request.choice.rocm,
            sdk_family=self.request.sdk_family,
            host_programs=toolchain.on_path(),
            rocmbuild=toolchain.own_code(),
        )

    def damage(self, outcome: Compilers) -> str | None:
        # An edit in any environment reaches this one, since uv links the same files into each.
        edited = sorted(integrity.damage_of(self.made[BuildVenv].venv).changed)
        return f"these packages were edited: {', '.join(edited)}" if edited else None

    def disk(self) -> int:
        unpacked = any(self.request.workspace.envs.glob(f"build-*/{_UNPACKED_SDK}"))
        return self.request.disk.unpack_sdk if self.request.sdk_family and not unpacked else 0

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> Compilers:
        venv, env = inputs.venv.value, {"ROCM_SDK_TARGET_FAMILY": inputs.sdk_family or ""}
        _install(inputs, job)
        rocm = inputs.rocm or _unpack_sdk(job, venv, env)
        with futures.ThreadPoolExecutor(1) as pool:
            hashing = pool.submit(toolchain.fingerprint, job.task, rocm, inputs.host_programs)
            prober = Prober(job.task, venv, env)
            torch = prober.require("torch_build", TorchBuild, "torch doesn't import", _OTHER_TORCH)
        misfits = _misfits(torch, rocm, installed=bool(inputs.rocm))
        if faults := [*torch_faults(torch, inputs.targets), *misfits]:
            raise CheckError(f"{'; '.join(faults)}.", _OTHER_TORCH)
        clang, cxx = rocm.clang or Path(), inputs.host_programs["g++"]
        hip_version, host_version = (toolchain.version_of(job.task, one) for one in (clang, cxx))
        digest, read = hashing.result()
        job.watch(read)
        return Compilers(
            summary=f"{torch.version}, HIP {torch.hip}",
            files=tuple(venv.glob("lib/*/site-packages/torch/version.py")),
            rocm=rocm,
            cxx=cxx,
            versions={
                "rocm": rocm.version,
                "hip compiler": f"{hip_version} ({digest})",
                "host compiler": host_version,
                "torch": torch.version,
            },
            programs=digest,
        )


def _install(inputs: _Inputs, job: Job) -> None:
    venv, fetcher = inputs.venv.value, job.fetcher
    packages = fetcher.installable(inputs.packages.value, inputs.python)
    if not any(venv.glob("lib/*/site-packages/torch")):
        size = sum(metadata.unpacked_size(pin.path) for pin in packages if pin.path)
        # From another disk uv can't link, so the run-time environment is a second copy.
        cache = nearest_existing(fetcher.uv.cache_folder())
        copies = 1 if cache.stat().st_dev == venv.stat().st_dev else 2
        require_disk(venv, size * copies, "unpacking torch")
    fetcher.uv.sync(inputs.python, venv, packages, again=job.force)


def _unpack_sdk(job: Job, venv: Path, env: dict[str, str]) -> Rocm:
    def sdk(*argv: str) -> str:
        failed = HostError(f"rocm-sdk {argv[0]} failed.", "It unpacks about 9 GiB; is there room?")
        result = job.task.run(
            [venv / "bin/rocm-sdk", *argv], env=env, capture=True, or_raise=failed, timeout=3600
        )
        return result.stdout.rpartition("\n")[2]

    if not any(venv.glob(_UNPACKED_SDK)):
        require_disk(venv, job.context.disk.unpack_sdk, "unpacking AMD's pip SDK")
    sdk("init")
    root, version = Path(sdk("path", "--root")), sdk("version")
    rocm = layouts.read(HostView(), root, version)
    if rocm is None or (lacks := [part for part in rocm.lacks if part != "amd_smi"]):
        raise CheckError(
            f"AMD's pip SDK {version} at {root} lacks {', '.join(lacks) if rocm else 'files'}.",
            "Its layout may have changed. Choose another --rocm, and please report it.",
        )
    return rocm


def _misfits(torch: TorchBuild, rocm: Rocm, *, installed: bool) -> list[str]:
    faults = []
    # From 7.13, HIP's version is no longer ROCm's.
    built_for = torch.rocm or (torch.hip if installed else None)
    if built_for and built_for.split(".")[:2] != rocm.series.split("."):
        faults.append(f"torch is for ROCm {built_for}, but the compiler is ROCm {rocm.version}")
    if torch.printed:  # vLLM's CMake would read that output as compiler flags.
        faults.append(f"importing torch prints {torch.printed!r}, which breaks vLLM's CMake")
    return faults
