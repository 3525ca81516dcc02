"""The `answer` check: vLLM and transformers give the same answers for a twin of each model.

A twin is a tiny model with the architecture of a real one.
"""

import math
from collections.abc import Sequence
from typing import Any

import msgspec
from msgspec import Struct

from rocmbuild.checks import Check
from rocmbuild.verify import twins
from rocmbuild.verify.checked_environment import Findings
from rocmbuild.verify.devices import DOCTOR, Device, fix_for
from rocmbuild.verify.prober import Prober
from rocmbuild.verify.replies import LIMIT, Reply
from rocmbuild.verify.twins import Twin

# The first run compiles the model and its Triton kernels, on one core.
SECONDS = 1800
# So that an error of the engine's reaches the probe.
_ENGINE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
_NO_GRAPHS = {"compilation_config": {"cudagraph_mode": "NONE"}}
# The scenes of probes/twin_scenes.py that every twin plays. Its kinds of media follow.
_SCENES = ("batch", "prefix", "sampling")


class _Scene(Struct):
    replies: list[Reply]
    lacks_default_kv_cache: bool = False


def climb(
    prober: Prober,
    devices: Sequence[Device],
    findings: Findings,
    models: Sequence[str],
    *,
    graphs: bool = True,
) -> Check:
    known = twins.load()
    missing = [model for model in models if model not in known]
    lacking = f"there is no twin of {', '.join(missing)}"
    if len(missing) == len(models):
        return Check("answer", "skip", f"no model was run: {lacking}")
    summaries = [
        ask(prober, known[model], device, findings, graphs=graphs)[1]
        for model in models
        if model in known
        for device in devices
    ]
    return findings.check("; ".join(summaries + [lacking] * bool(missing)))


def ask(
    prober: Prober,
    twin: Twin,
    device: Device,
    findings: Findings,
    *,
    graphs: bool,
    probe: str = "twin_answer",
    **arguments: Any,
) -> tuple[float, str]:
    """Add what is wrong with the twin's answers to `findings`. Return the error and a summary."""
    names = [*_SCENES, *twin.placeholders]
    scenes, failure = prober.with_env(device.env | _ENGINE).collect(
        probe,
        _Scene,
        twin=msgspec.to_builtins(twin),
        scenes=names,
        device=device.index,
        flags=device.flags | ({} if graphs else _NO_GRAPHS),
        seconds=SECONDS,
        **arguments,
    )
    played, subject = dict(zip(names, scenes, strict=False)), f"a twin of {twin.architecture}"

    def add(scene: str, problem: str, fix: str) -> None:
        detail = f"{subject} on {device.arch}, given {scene}: {problem}"
        findings.add_problem(twin.architecture, detail, fix)

    for name, scene in played.items():
        for reply in scene.replies:
            prober.task.log(f"# {name}, {reply.request}: error {reply.error:.3f}")
            if problem := reply.problem:
                add(name, f"{problem}, for {reply.request}", DOCTOR)
    if failure or len(scenes) < len(names):
        fix = fix_for(failure.output) if failure else DOCTOR
        add(names[min(len(scenes), len(names) - 1)], str(failure or "there was no reply"), fix)
    error = max((reply.error for scene in scenes for reply in scene.replies), default=math.nan)
    not_run = [f"{name} (no decoder)" for name, scene in played.items() if not scene.replies]
    not_run += ["graphs (skipped as asked)"] * (not graphs)
    if any(scene.lacks_default_kv_cache for scene in scenes):
        not_run.append("the extensible KV cache (vLLM turns it off here)")
    answered = ", ".join(name for name, scene in played.items() if scene.replies)
    return error, (
        f"{subject}, compiled, on {device} matches transformers within {error:.3f} (limit {LIMIT})"
        f" for {answered}" + (f"; not run: {', '.join(not_run)}" if not_run else "")
    )
