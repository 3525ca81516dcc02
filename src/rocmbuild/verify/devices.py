"""The GPUs on which the `gpu` and `answer` checks run, or the reason why there are none."""

import os
from collections.abc import Mapping, Sequence

from msgspec import Struct

from rocmbuild.checks import Verdict
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.models import recipes
from rocmbuild.verify.prober import ProbeFailed, Prober

DOCTOR = "Run rocmbuild doctor: the cause is often the kernel, the firmware or an override."
_ONE_GPU = (
    "vLLM asks amdsmi for the first GPU, whatever HIP_VISIBLE_DEVICES says. Run it where it sees"
    " only the target, such as a container that is given only that GPU's render node."
)


class Device(Struct, frozen=True):
    index: int
    """The GPU's number in torch."""
    arch: str
    name: str
    flags: dict[str, recipes.FlagValue]
    env: dict[str, str]
    """The variables that serve sets for every model on this GPU, as it does `flags`."""

    def __str__(self) -> str:
        return f"{self.arch} ({self.name})"


class NoDevice(Struct, frozen=True):
    status: Verdict
    detail: str
    fix: str = ""


class _Platform(Struct):
    platform: str
    vllm_arch: str
    amdsmi_before_torch: int
    amdsmi_after_torch: int
    archs: list[str]
    names: list[str]


def obstacle(view: HostView, archs: Sequence[str]) -> str | None:
    """Return the reason why no kernel for `archs` can be run here, if none can."""
    gpus = find_gpus(view)
    if not gpus:
        return "this machine has no AMD GPU"
    targets = [gpu for gpu in gpus if not archs or gpu.arch in archs]
    if not targets:
        return f"the GPU here is {', '.join(gpu.arch for gpu in gpus)}, which is not a target"
    for node in ("/dev/kfd", targets[0].render_node):
        if not os.access(view.at(node), os.R_OK | os.W_OK):
            return f"you can't open {node} (see rocmbuild doctor)"
    return None


def find(
    prober: Prober,
    view: HostView,
    archs: Sequence[str],
    seconds: float,
    versions: Mapping[str, str],
) -> list[Device] | NoDevice:
    """Return one GPU of each target that this machine has, if vLLM sees them as it should.

    `versions` has the installed packages, on which serve's settings for a GPU depend.
    """
    if reason := obstacle(view, archs):
        return NoDevice("skip", reason)
    try:
        seen = prober.ask("gpu_platform", _Platform, seconds=seconds)
    except ProbeFailed as failure:
        return NoDevice("fail", f"starting vLLM's platform: {failure}", fix_for(failure.output))
    if seen.amdsmi_before_torch != seen.amdsmi_after_torch or not seen.archs:
        detail = (
            f"amdsmi counts {seen.amdsmi_before_torch} GPUs before torch is imported and"
            f" {seen.amdsmi_after_torch} after, and torch counts {len(seen.archs)}"
        )
        return NoDevice("fail", detail, "amdsmi and torch have to share one libamd_smi.")
    if seen.platform != "RocmPlatform":
        return NoDevice("fail", f"vLLM picks {seen.platform}, not ROCm", DOCTOR)
    first = {arch: seen.archs.index(arch) for arch in seen.archs if not archs or arch in archs}
    if not first:
        detail = f"the run time reports {', '.join(seen.archs)}, not {', '.join(archs)}"
        return NoDevice("fail", detail, "Unset HSA_OVERRIDE_GFX_VERSION, HIP_VISIBLE_DEVICES.")
    if seen.vllm_arch and seen.vllm_arch not in first:
        detail = (
            f"vLLM takes its architecture from another GPU, a {seen.vllm_arch}, and would choose"
            f" that GPU's kernels for the {', '.join(first)}"
        )
        return NoDevice("fail", detail, _ONE_GPU)
    return [Device(n, arch, seen.names[n], *_defaults(arch, versions)) for arch, n in first.items()]


def fix_for(output: str) -> str:
    """Return the advice for a probe that failed on the GPU and printed `output`."""
    from rocmbuild import diagnose  # Imported late: a run with nothing to do doesn't need it.

    known = diagnose.of_output(output).findings
    return known[0].fix if known else DOCTOR


def _defaults(
    arch: str, versions: Mapping[str, str]
) -> tuple[dict[str, recipes.FlagValue], dict[str, str]]:
    target = recipes.Target(arch, versions["vllm"], versions["torch"])
    layers = [one for one in recipes.knowledge().gpu if one.applies_to(target)]
    flags = {name.replace("-", "_"): value for one in layers for name, value in one.flags.items()}
    return flags, {name: str(value) for one in layers for name, value in one.env.items()}
