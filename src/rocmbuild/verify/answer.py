"""The `answer` check: vLLM and transformers give the same answers for a twin of each model.

A twin is a tiny model with the architecture of a real one.
"""

import math
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from rocmbuild.checks import Check
from rocmbuild.verify import twins
from rocmbuild.verify.devices import DOCTOR, Device, fix_for
from rocmbuild.verify.probing import Prober
from rocmbuild.verify.subject import Findings
from rocmbuild.verify.twins import Twin

# The first run compiles the model's Triton kernels, on one core.
SECONDS = 1200
# The largest difference of a log-probability. docs/proof.md gives the reason for the figure.
TOLERANCE = 0.2
_ENGINE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # So that an error of the engine's reaches the probe.
    "TORCHDYNAMO_DISABLE": "1",  # Even in eager mode, vLLM would spend long on torch.compile.
}


class Comparison(Struct):
    """The prompt tokens and log-probabilities from vLLM and from transformers for one request."""

    prompt: list[int]
    expected_prompt: list[int]
    got: list[float]
    expected: list[float]

    @property
    def error(self) -> float:
        differences = [abs(a - b) for a, b in zip(self.got, self.expected, strict=True)]
        return math.nan if any(map(math.isnan, differences)) else max(differences, default=math.nan)

    @property
    def problem(self) -> str | None:
        if self.prompt != self.expected_prompt:
            return (
                f"vLLM's prompt of {len(self.prompt)} tokens differs from transformers' of"
                f" {len(self.expected_prompt)}"
            )
        if not self.error <= TOLERANCE:
            return f"log-probabilities differ from transformers' by {self.error:.2f}"
        return None


def climb(
    prober: Prober, devices: Sequence[Device], findings: Findings, models: Sequence[str]
) -> Check:
    known = twins.load()
    missing = [model for model in models if model not in known]
    lacking = f"there is no twin of {', '.join(missing)}"
    if len(missing) == len(models):
        return Check("answer", "skip", f"no model was run: {lacking}")
    summaries = []
    for twin in (known[model] for model in models if model in known):
        for device in devices:
            error = _ask(prober, twin, device, findings)
            summaries.append(
                f"a twin of {twin.architecture} on {device} answers {', '.join(twin.requests)}"
                f" within {error:.2f} of transformers' log-probabilities"
            )
    return findings.check("; ".join(summaries + [lacking] * bool(missing)))


def _ask(prober: Prober, twin: Twin, device: Device, findings: Findings) -> float:
    """Add what is wrong with the twin's answers to `findings`, and return their largest error."""
    answers, failure = prober.with_env(device.env | _ENGINE).collect(
        "twin_answer",
        Comparison,
        twin=msgspec.to_builtins(twin),
        device=device.index,
        flags=device.flags,
        seconds=SECONDS,
    )
    problems = {kind: one.problem for kind, one in zip(twin.requests, answers, strict=False)}
    if failure:
        problems[twin.requests[min(len(answers), len(twin.requests) - 1)]] = str(failure)
    for kind, problem in problems.items():
        if problem:
            detail = f"a twin of {twin.architecture} on {device.arch}, given {kind}: {problem}"
            fix = fix_for(failure.output) if failure else DOCTOR
            findings.add_problem(twin.architecture, detail, fix)
    return max((one.error for one in answers), default=math.nan)
