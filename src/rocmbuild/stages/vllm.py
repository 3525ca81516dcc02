"""`vllm`: compile the HIP kernels through vLLM's own build backend, and make the wheel."""

import io
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from rocmbuild import diagnose, files
from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.errors import CompileError
from rocmbuild.host.resources import GIB
from rocmbuild.sources import patches, trees
from rocmbuild.sources.git import GitRef
from rocmbuild.stacks.catalogue import Release
from rocmbuild.stages import building, vllm_project
from rocmbuild.stages.compile_tree import CompileTree, State
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import Resolved, SourceTree, VllmWheel
from rocmbuild.stages.toolchain import Toolchain
from rocmbuild.wheels import write
from rocmbuild.wheels.label import Flavour, Label

T = TypeVar("T")
Env = dict[str, str]
# The inputs that show in the source's own files.
_OF_THE_SOURCE = ("source", "patches", "patch order")


class Vllm(BuildStage[VllmWheel]):
    name = "vllm"
    needs = ("source", "resolve", "venv", "torch", "canary")
    outcome = VllmWheel

    def inputs(self) -> Inputs:
        source = self.made[SourceTree]
        return {
            **Toolchain(self.build).inputs(),
            "source": f"{source.version} ({source.identity[:16]})",
            "patches": {name: sha256[:12] for name, sha256 in source.patches.items()},
            "patch order": [patch.name for patch in self.build.user_patches],
            "triton_kernels": source.triton_kernels_origin,
            "requires": self._added_requirements(),
            "flavour": self._flavour(),
            "editable": source.tree if self.settings.editable else None,
        }

    def disk(self) -> int:
        debug = self.settings.debug or self.settings.stock
        return (4 if debug else 2) * len(self.build.archs) * GIB

    def run(self, job: Job) -> VllmWheel:
        toolchain, source = Toolchain(self.build), self.made[SourceTree]
        if not self.settings.with_:  # A plug-in may bring the model.
            vllm_project.require_models(source.tree, self.settings.check_model)
        tree = CompileTree(self._home(toolchain))
        env = self._prepare(job, toolchain, tree)
        if self.settings.editable:
            tree.touch_what_differs(source.tree / "csrc")
            self._convert_headers(job, tree, env)
            wheel = self._call_backend(job, tree, source.tree, env)
            commands = source.tree / "compile_commands.json"
            if commands.is_symlink() or not commands.exists():
                files.point(commands, tree.objects / "compile_commands.json")
        else:
            wheel = self._pack(job, tree, self._compile(job, tree, env))
        libraries = sorted(source.tree.glob("vllm/*.so")) if self.settings.editable else []
        return VllmWheel(
            summary=wheel.name,
            files=(job.out / wheel.name, *libraries),
            wheels=(building.keep(job, wheel),),
        )

    def _prepare(self, job: Job, toolchain: Toolchain, tree: CompileTree) -> Env:
        source, home = self.made[SourceTree], tree.home
        toolchain.write_cmake_file(home, {"ROCMBUILD_LONG_OBJECTS": ";".join(self._weights())})
        config = f"[build_ext]\nbuild_temp = {tree.objects}\n[bdist_wheel]\ncompression = stored\n"
        files.write(home / "setup.cfg", config)
        label = Label(self.build.choice.stack.rocm, self.build.archs, self._flavour(), job.digest)
        env = toolchain.environment() | {
            "VLLM_TARGET_DEVICE": "rocm",
            "VLLM_VERSION_OVERRIDE": f"{source.version}+{label}",
            "VLLM_DISABLE_SCCACHE": "1",
            "CMAKE_ARGS": f"-C{home / 'toolchain.cmake'}",
            "DIST_EXTRA_CONFIG": str(home / "setup.cfg"),
            "FETCHCONTENT_BASE_DIR": str(home / "fetched"),
        }
        if source.triton_kernels:
            kernels = home / "triton_kernels"
            trees.mirror(source.triton_kernels, kernels, trees.sources_in(source.triton_kernels))
            env["TRITON_KERNELS_SRC_DIR"] = str(kernels)
        return env

    def _compile(self, job: Job, tree: CompileTree, env: Env) -> State:
        source, last = self.made[SourceTree], tree.take_state()
        names = trees.sources_in(source.tree)
        others = {key: value for key, value in self.inputs().items() if key not in _OF_THE_SOURCE}
        state = State.of(source.tree, names, [others, source.version, source.speed_ups], job.digest)
        self._lay_out(source.tree, names, tree.source)
        if not last or last.headers != state.headers:
            self._convert_headers(job, tree, env)
        if not last or last.backend != state.backend:
            write.unpack(self._call_backend(job, tree, tree.source, env), files.fresh(tree.site))
            files.remove(tree.source / "build")  # setuptools' copy of the package
        else:
            state = replace(state, digest=last.digest)
            if state != last:
                self._call_ninja(job, tree, env)
        tree.save_state(state)
        return state

    def _convert_headers(self, job: Job, tree: CompileTree, env: Env) -> None:
        # vLLM doesn't tell Ninja that hipify writes headers, so Ninja would see an edited one only
        # in the run after this, and the wheel would hold the old code. If the tree has changed too
        # much for this to work, CMake starts it afresh.
        if (tree.objects / "build.ninja").exists():
            ninja = Toolchain(self.build).venv / "bin/ninja"
            if not job.task.run([ninja, "-C", tree.objects, "hipify_all"], env=env).ok:
                files.remove(tree.objects)

    def _call_backend(self, job: Job, tree: CompileTree, project: Path, env: Env) -> Path:
        venv, editable = Toolchain(self.build).venv, self.settings.editable

        def attempt(env: Env) -> Path:
            progress = self._progress(job, tree)
            return building.build_wheel(
                job, "vLLM", venv, project, env, editable=editable, progress=progress
            )

        return self._while_memory_lacks(job, attempt, env)

    def _call_ninja(self, job: Job, tree: CompileTree, env: Env) -> None:
        ninja = Toolchain(self.build).venv / "bin/ninja"
        libraries = sorted(library.name for library in tree.site.glob("vllm/*.so"))

        def attempt(env: Env) -> None:
            job.task.run(
                [ninja, "-C", tree.objects, f"-j{env['MAX_JOBS']}", *libraries],
                env=env,
                on_line=self._progress(job, tree),
                or_raise=building.failure("vLLM"),
            )

        self._while_memory_lacks(job, attempt, env)
        for name in libraries:
            (tree.site / "vllm" / name).write_bytes((tree.objects / name).read_bytes())

    def _while_memory_lacks(self, job: Job, attempt: Callable[[Env], T], env: Env) -> T:
        """Halve the jobs each time that a compiler is killed for want of memory."""
        jobs = int(env["MAX_JOBS"])
        job.task.note(f"Compiling for {', '.join(self.build.archs)} with {jobs} jobs.")
        while True:
            try:
                return attempt(env | {"MAX_JOBS": str(jobs)})
            except CompileError as error:
                found = diagnose.explain(io.BytesIO(error.output.encode()))
                if jobs == 1 or not any(finding.kind == "compiler-oom" for finding in found):
                    raise
            jobs //= 2
            job.task.note(f"A compiler ran out of memory. Going on with {jobs} jobs.", warning=True)

    def _pack(self, job: Job, tree: CompileTree, state: State) -> Path:
        """The backend's wheel, with today's Python modules and version."""
        old, new = f".b{state.digest}", f".b{job.digest}"
        members: dict[str, Path | bytes] = {}
        for name, path in write.members_of(tree.site).items():
            content: Path | bytes = path
            if name == "vllm/_version.py" or name.endswith("-info/METADATA"):
                content = path.read_bytes().replace(old.encode(), new.encode())
            elif name.endswith(".py") and (tree.source / name).is_file():
                content = tree.source / name
            members[name.replace(old, new)] = content
        applied = self.made[SourceTree].patches
        if fixes := [f"{patch.name}\n" for patch in patches.built_in() if patch.name in applied]:
            info = next(tree.site.glob("*.dist-info")).name.replace(old, new)
            members[f"{info}/{patches.LIST_IN_WHEEL}"] = "".join(fixes).encode()
        return write.pack(job.scratch / write.filename(tree.site).replace(old, new), members)

    def _home(self, toolchain: Toolchain) -> Path:
        """One lasting tree for each toolchain and origin. A patch or a commit changes few files."""
        origin = self.build.origin
        where = origin.url if isinstance(origin, GitRef) else getattr(origin, "version", origin)
        key = files.digest([toolchain.inputs(), toolchain.venv.name, where, self.settings.editable])
        return self.build.workspace.trees / f"vllm-{key}"

    def _lay_out(self, source: Path, names: list[Path], target: Path) -> None:
        # This also clears setuptools' build/lib*, whose leftovers would be packed.
        trees.mirror(source, target, names)
        with (target / vllm_project.REQUIREMENTS).open("a") as file:
            file.writelines(f"\n{line}" for line in self._added_requirements())
        # Without git's file list, setuptools would leave out the package's data files.
        with (target / "MANIFEST.in").open("a") as file:
            file.write("\ngraft vllm\nglobal-exclude *.pyc\n")

    def _added_requirements(self) -> list[str]:
        """The extensions load with the very torch that they were compiled against, and no other."""
        lock = self.made[Resolved].lock
        exact = [pin for pin in lock.runtime if pin.name in ("torch", "torchvision")]
        floor = self.build.catalogue.pins.transformers
        return [*(f"{p.name}=={p.version}" for p in exact), f"transformers{floor}", "amdsmi"]

    def _flavour(self) -> Flavour:
        if not isinstance(self.build.origin, Release):
            return "custom"
        return "stock" if self.settings.stock else ""

    def _weights(self) -> dict[str, int]:
        release = self.build.catalogue.matching(self.made[SourceTree].version)
        return release.heavy_objects if release else {}

    def _progress(self, job: Job, tree: CompileTree) -> building.NinjaProgress:
        weights = self._weights()
        return building.NinjaProgress(job.task, lambda: tree.objects_left(weights))
