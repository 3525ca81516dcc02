"""`triton`: check the Triton that came with torch, or build Triton from git."""

import os
from pathlib import Path

from msgspec import field

from rocmbuild import files, process
from rocmbuild.compile import backend
from rocmbuild.compile.toolchain import find_ccache, without_users_settings
from rocmbuild.engine.stage import Inputs, Job, Keyed, RunContext
from rocmbuild.errors import CheckError, HostError
from rocmbuild.packages import pins, torch
from rocmbuild.packages.download import NotCached, require_disk
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python
from rocmbuild.pipeline.outcomes import BuildVenv, Resolved, TritonWheels
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.sources.git import GitRef
from rocmbuild.verify.prober import ProbeFailed
from rocmbuild.wheels import write

# The low byte of a code object's e_flags, from LLVM's AMDGPUUsage.
_MACHINES = {
    "gfx906": 0x2F, "gfx908": 0x30, "gfx90a": 0x3F, "gfx942": 0x4C, "gfx950": 0x4F, "gfx1030": 0x36,
    "gfx1100": 0x41, "gfx1101": 0x46, "gfx1102": 0x47, "gfx1103": 0x44, "gfx1150": 0x43,
    "gfx1151": 0x4A, "gfx1152": 0x55, "gfx1153": 0x58, "gfx1200": 0x48, "gfx1201": 0x4E,
}  # fmt: skip


class _Inputs(Inputs, frozen=True):
    required: Keyed[tuple[str, str]]
    """The name and the version under which torch requires Triton."""
    vendors: Keyed[Pin | None] = field(name="vendor's")
    from_source: bool
    git: Keyed[GitRef | None]
    """None if no commit of that version is known."""
    python: Keyed[Python]
    targets: tuple[str, ...]
    venv: Keyed[Path]
    """Not in the cache key: it only supplies packages for testing the wheel."""


class Triton(BuildStage[_Inputs, TritonWheels]):
    name = "triton"
    needs = ("resolve", "venv")
    runs_beside = True
    outcome = TritonWheels

    def inputs(self) -> _Inputs:
        resolved, given = self.made[Resolved], self.settings.triton_git
        name, version = resolved.lock.triton_name, resolved.lock.triton_version
        vendors = resolved.lock.pin(name)
        vllm, series = self.request.vllm, ".".join(version.split(".")[:2])
        ours = self.request.catalogue.pins.triton_git.get(series)
        address = given or ours or (vllm.triton_git if vllm.triton == series else None)
        source = GitRef.parse(address) if address else None
        return _Inputs(
            required=Keyed((name, version), f"{name} {version}"),
            vendors=Keyed(vendors, vendors and vendors.identity),
            from_source=self.settings.triton == "source",
            git=Keyed(source, str(source)),
            python=Keyed(resolved.python, resolved.python.version),
            targets=self.request.archs,
            venv=Keyed(self.made[BuildVenv].venv),
        )

    def stale(self, outcome: TritonWheels) -> str | None:
        return "--upgrade was given" if outcome.built_from and self.settings.upgrade else None

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> TritonWheels:
        name, version = inputs.required.value
        if inputs.from_source:
            reason: str | None = "it was asked for"
        elif vendors := inputs.vendors.value:
            reason = _fault(inputs, job, job.fetcher.wheel(vendors, inputs.python.value))
        else:
            reason = f"the index has no {name} {version}"
        made: list[Pin] = []
        built_from = None
        if reason:
            if not (source := inputs.git.value):
                raise CheckError(
                    f"Triton has to be built, since {reason}. But this torch requires {version},"
                    " of which neither rocmbuild nor this vLLM pins a commit.",
                    "Name a commit of that version with --triton-git, or choose another --rocm.",
                )
            job.task.note(f"Building Triton from {source}: {reason}.")
            wheel, built_from = _build(inputs, source, job)
            if fault := _fault(inputs, job, wheel):
                raise CheckError(
                    f"The newly built Triton doesn't work: {fault}.", "Check --triton-git."
                )
            made.append(backend.keep(job, wheel))
        if name != "triton":
            made.append(Pin.of_wheel(torch.triton_alias(job.out, name, version)))
        return TritonWheels(
            summary=f"{name} {version}{', built from git,' if reason else ''} compiles for"
            f" {', '.join(inputs.targets)}",
            files=tuple(pin.path for pin in made if pin.path),
            wheels=tuple(made),
            built_from=built_from,
        )


def _fault(inputs: _Inputs, job: Job, wheel: Path) -> str | None:
    env = {"TRITON_CACHE_DIR": str(files.fresh(job.scratch / "cache"))}
    prober = backend.with_wheel(job, inputs.venv.value, wheel, env)
    try:
        machines = prober.ask("triton_compile", dict[str, int], archs=inputs.targets)
    except ProbeFailed as failure:
        return f"{wheel.name} can't compile a kernel ({failure})"
    for arch, machine in machines.items():
        if machine != _MACHINES[arch]:
            return f"{wheel.name} gave no code object for {arch}"
    return None


def _build(inputs: _Inputs, source: GitRef, job: Job) -> tuple[Path, str]:
    context, uv, python, url = job.context, job.fetcher.uv, inputs.python.value, source.url
    git = context.git(job.task)
    commit = git.commit(source, newest=context.upgrade).hash
    # Triton builds inside its source tree, so keep that tree for Ninja to resume.
    home = context.workspace.tree(f"triton-{files.digest([commit, python.version])}")
    if job.force:
        files.remove(home)
    if not (home / "source").exists():
        require_disk(home, context.disk.build_triton, "building Triton")
        git.export(url, commit, job.scratch / "triton")
        home.mkdir(parents=True, exist_ok=True)
        (job.scratch / "triton").rename(home / "source")
    _require_its_needs(home / "source", context)
    files.remove(home / "venv")
    uv.make_venv(python, home / "venv")
    lock = uv.resolve(python, [f"-r {home / 'source/python/requirements.txt'}"])
    tools = job.fetcher.installable(pins.from_pylock(lock, python.version), python)
    uv.sync(python, home / "venv", tools)
    # No ROCm variable is set: its CMake must not find ROCm's LLVM in place of its own.
    env = {
        "PATH": f"{home / 'venv/bin'}:{process.search_path()}",
        **without_users_settings(job),
        "MAX_JOBS": str(context.jobs()),
        "GIT_CEILING_DIRECTORIES": str(home),
        "CCACHE_DIR": str(context.cache / "ccache"),
        "TRITON_HOME": str(context.cache / "triton"),
        "TRITON_BUILD_PROTON": "OFF",
        "TRITON_APPEND_CMAKE_ARGS": "-DTRITON_BUILD_UT=OFF",
        "TRITON_BUILD_WITH_CCACHE": str(bool(find_ccache())).lower(),
        **({"CCACHE_RECACHE": "1"} if job.force else {}),
        **process.inherited(*process.WEB, "TRITON_OFFLINE_BUILD", "*_SYSPATH"),
    }
    built = backend.build_wheel(job, "Triton", home / "venv", home / "source", env)
    wheel = write.repack(
        write.unpack(built, job.scratch / "site"), job.scratch, *inputs.required.value
    )
    return wheel, str(GitRef(url, commit))


def _require_its_needs(source: Path, context: RunContext) -> None:
    """Raise an error if zlib is missing, or if an offline build lacks Triton's LLVM.

    Triton's own build would fail only after its download, or at its last link.
    """
    cmake = source / "CMakeLists.txt"
    text = files.read_text(cmake, "file") if cmake.exists() else ""
    if "PRIVATE z)" in text and not Path("/usr/include/zlib.h").exists():
        raise HostError("Building Triton needs zlib.", "Install zlib1g-dev, or zlib-devel.")
    llvm = os.environ.get("LLVM_SYSPATH") or any(context.cache.glob("triton/*/llvm"))
    if text and context.offline and not llvm:
        raise NotCached("Triton's LLVM")
