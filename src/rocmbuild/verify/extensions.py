"""The `extensions` check: every compiled module loads and registers its ops."""

from msgspec import Struct

from rocmbuild.checks import Check
from rocmbuild.verify.checked_environment import REBUILD, Findings, Subject, required_modules


class _Loaded(Struct):
    ops: dict[str, int]
    errors: dict[str, str]
    hip_runtimes: list[str]


def climb(subject: Subject) -> Check:
    findings, release = Findings("extensions"), subject.release
    present = {
        file.name.partition(".")[0]: str(file) for file in sorted(subject.package.glob("*.so"))
    }
    required = required_modules(subject.listed_modules, release, present, ours=bool(subject.label))
    for name in (*required.hip, *required.host):
        if name not in present:
            findings.add("fail", f"vllm.{name} is not installed", REBUILD)
    loaded = subject.prober.ask("extension_modules", _Loaded, modules=present)
    for name in present:
        if name in loaded.errors:
            fix = "vLLM has to run with the very torch that it was built against. " + REBUILD
            findings.add("fail", f"vllm.{name} doesn't load: {loaded.errors[name]}", fix)
        elif name in required.hip and not loaded.ops[name]:
            findings.add("fail", f"vllm.{name} registers no op", REBUILD)
    if len(loaded.hip_runtimes) > 1:
        findings.add(
            "warn",
            f"two HIP run times are loaded: {' and '.join(loaded.hip_runtimes)}",
            "If kernels fail, build with --rocm 7.13, where torch and vLLM share one.",
        )
    return findings.check(
        f"{len(present)} modules load and register {sum(loaded.ops.values())} ops"
    )
