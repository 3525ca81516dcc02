"""`vllm`: compile the HIP kernels through vLLM's own build backend, and make the wheel."""

from pathlib import Path

from rocmbuild import files
from rocmbuild.compile import backend
from rocmbuild.compile.toolchain import Toolchain
from rocmbuild.compile.tree import CompileTree
from rocmbuild.compile.vllm import PLACEHOLDER, Compilation
from rocmbuild.engine.stage import Inputs, Job, Keyed, key_of
from rocmbuild.host.resources import GIB
from rocmbuild.packages.pins import Pin
from rocmbuild.sources import project
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import Resolved, SourceTree, VllmWheel
from rocmbuild.wheels.label import Flavour, Label


class _Inputs(Inputs, frozen=True):
    toolchain: Toolchain
    source: Keyed[SourceTree]
    version: str
    triton_kernels: str | None
    fixes: tuple[str, ...]
    requires: list[str]
    rocm: str
    flavour: Flavour
    editable: Path | None
    place: Keyed[str]
    """Only chooses the compile tree."""
    weights: Keyed[dict[str, int]]
    """Only order the compile."""
    models: Keyed[tuple[str, ...]]
    """Only make a build fail sooner than `verify` would."""


class Vllm(BuildStage[_Inputs, VllmWheel]):
    name = "vllm"
    needs = ("source", "resolve", "venv", "torch", "canary")
    outcome = VllmWheel

    def inputs(self) -> _Inputs:
        source, request = self.made[SourceTree], self.request
        release = request.catalogue.matching(source.version)
        # The extensions load with the very torch that they were compiled against, and no other.
        exact = [p for p in self.made[Resolved].lock.runtime if p.name in ("torch", "torchvision")]
        floor = f"transformers{request.catalogue.pins.transformers}"
        patched: Flavour = "stock" if self.settings.stock else ""
        return _Inputs(
            toolchain=self.toolchain(),
            source=Keyed(source, source.contents),
            version=source.version,
            triton_kernels=source.triton_kernels_contents,
            fixes=source.fixes,
            requires=[*(f"{pin.name}=={pin.version}" for pin in exact), floor, "amdsmi"],
            rocm=request.choice.stack.rocm,
            flavour=patched if request.origin.release else "custom",
            editable=request.origin.in_place,
            place=Keyed(request.origin.place),
            weights=Keyed(release.heavy_objects if release else {}),
            # A plug-in may bring the model.
            models=Keyed(() if self.settings.with_ else self.settings.check_model),
        )

    def disk(self) -> int:
        debug = self.settings.debug or self.settings.stock
        return (4 if debug else 2) * len(self.request.archs) * GIB

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> VllmWheel:
        source, toolchain = inputs.source.value, inputs.toolchain
        project.require_models(source.tree, inputs.models.value)
        tree = CompileTree(_home(inputs, job))
        if job.force:
            files.remove(tree.home)
        digest = job.digest if inputs.editable else PLACEHOLDER
        label = Label(inputs.rocm, toolchain.targets, inputs.flavour, digest)
        version, weights = f"{inputs.version}+{label}", inputs.weights.value
        compilation = Compilation(job, toolchain, tree, version, source.triton_kernels, weights)
        if inputs.editable:
            pin = backend.keep(job, compilation.in_place(inputs.editable))
            libraries = sorted(inputs.editable.glob("vllm/*.so"))
        else:
            key = key_of(inputs)
            settings = files.digest(key | {"source": None, "fixes": None})
            state = compilation.copy_of(source.tree, source.hashes(), inputs.requires, settings)
            portable = key | {"toolchain": toolchain.portable}
            pin, libraries = Pin.of_wheel(compilation.pack(state, portable, [*inputs.fixes])), []
        wheel = job.out / pin.filename
        for other in set(job.out.glob("*.whl")) - {wheel}:  # From before the toolchain changed.
            other.unlink()
        return VllmWheel(summary=wheel.name, files=(wheel, *libraries), wheels=(pin,))


def _home(inputs: _Inputs, job: Job) -> Path:
    """Return the compile tree. Builds that differ by a patch or a commit share one."""
    toolchain = inputs.toolchain
    kind = [toolchain.venv.name, toolchain.targets, toolchain.debug, toolchain.stock]
    key = files.digest([*kind, inputs.place.value, bool(inputs.editable)])
    return job.means.workspace.trees / f"vllm-{key}"
