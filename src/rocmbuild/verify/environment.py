"""The `environment` check: the packages belong together, and to ROCm."""

import re

from packaging.utils import canonicalize_name

from rocmbuild.checks import Check
from rocmbuild.packages.resolver import is_cuda_package
from rocmbuild.packages.uv import Uv
from rocmbuild.verify.checked_environment import Findings, Subject, TorchBuild
from rocmbuild.verify.prober import ProbeFailed
from rocmbuild.wheels.bundles import covers

_REMAKE = "Make a new environment with rocmbuild all, or rocmbuild install WHEELHOUSE."


def climb(subject: Subject) -> Check:
    findings, prober, installed = Findings("environment"), subject.prober, subject.installed
    try:
        for fault in torch_faults(prober.ask("torch_build", TorchBuild), subject.archs):
            findings.add("fail", fault, _REMAKE)
    except ProbeFailed as failure:
        findings.add("fail", f"torch doesn't import: {failure}", _REMAKE)

    if len(owners := installed.triton_owners) != 1:
        detail = f"{' and '.join(owners)} overwrite each other" if owners else "Triton is missing"
        findings.add("fail", detail, _REMAKE)
    if cuda := sorted(filter(is_cuda_package, installed.versions)):
        findings.add("fail", f"CUDA packages are installed: {', '.join(cuda)}", _REMAKE)
    try:
        prober.ask("amdsmi_library", str)
    except ProbeFailed as failure:
        findings.add("fail", f"amdsmi doesn't work, so vLLM won't pick ROCm: {failure}", _REMAKE)

    result = Uv(prober.task, prober.venv).run("pip", "check", "--python", prober.venv)
    without = listed.without if (listed := subject.listed_modules) else ()
    if not result.ok:
        for conflict in re.findall(r"(?m)^The package .*", result.tail) or [result.tail]:
            lacking = re.search(r"requires `([\w.-]+).*not installed", conflict)
            if lacking and canonicalize_name(lacking[1]) in without:
                findings.add("warn", conflict.replace("`", ""), "The build was made --without it.")
            else:
                findings.add("fail", conflict.replace("`", ""), _REMAKE)
    return findings.check(
        f"torch {installed.versions.get('torch')} for ROCm, one Triton, amdsmi, no CUDA;"
        f" {len(installed.versions)} packages are consistent"
    )


def torch_faults(torch: TorchBuild, archs: tuple[str, ...]) -> list[str]:
    faults = []
    if not torch.hip:
        faults.append(f"torch {torch.version} is not a ROCm build")
    lacking = [arch for arch in archs if not any(covers(has, arch) for has in torch.archs)]
    if torch.archs and lacking:
        faults.append(f"torch has code for {', '.join(torch.archs)}, not {', '.join(lacking)}")
    if torch.vision_error:
        faults.append(f"torchvision doesn't fit torch {torch.version}: {torch.vision_error}")
    return faults
