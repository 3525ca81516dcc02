"""What can be known to fail before a server has spent minutes on starting."""

import socket
from collections.abc import Iterable
from pathlib import Path

from rocmbuild.checks import Check, passed
from rocmbuild.host.resources import GIB
from rocmbuild.models.recipes import Knowledge, Recipe
from rocmbuild.process import Task
from rocmbuild.serving import flags as flag
from rocmbuild.serving import memory
from rocmbuild.serving import plan as plans
from rocmbuild.serving.client import is_loopback
from rocmbuild.serving.device import Device
from rocmbuild.serving.plan import Plan
from rocmbuild.verify.probing import ProbeFailed, Prober


def architecture(plan: Plan, venv: Path | None) -> Check:
    wanted = plan.checkpoint.architectures
    if not venv:
        return Check("architecture", "skip", "There is no build to ask.")
    if not wanted:
        return Check("architecture", "skip", "The model's config.json was not read.")
    if flag.text(plan.flags, "model-impl") == "transformers" or "hf-overrides" in plan.flags:
        return Check("architecture", "skip", "Your flags choose the model's class.")
    try:
        known = Prober(Task(), venv).ask("model_registry", list[str])
    except ProbeFailed as failure:
        detail = f"vLLM in {venv} can't list its models: {failure}."
        return Check("architecture", "fail", detail, "Run rocmbuild verify on that environment.")
    if found := [name for name in wanted if name in known]:
        return Check("architecture", "ok", f"The build knows {found[0]}.")
    oldest = plan.recipe.oldest_vllm
    release = f"vLLM {oldest} or later" if oldest else "a newer vLLM"
    return Check(
        "architecture",
        "fail",
        f"The build doesn't know {' or '.join(wanted)}.",
        f"Build {release} with rocmbuild all --vllm RELEASE, or try -- --model-impl transformers.",
    )


def fit(plan: Plan, known: Knowledge) -> list[Check]:
    return [_gpus(plan), _number_format(plan, known), _memory(plan)]


def fitting(recipes: Iterable[Recipe], device: Device, known: Knowledge) -> list[str]:
    """The recipes that nothing rules out on `device`."""
    sized = (plans.sized(plans.make(recipe, device, known), None) for recipe in recipes)
    return [plan.recipe.name for plan in sized if passed(fit(plan, known))]


def exposure(plan: Plan, has_key: bool) -> Check:
    if is_loopback(plan.host):
        return Check("exposure", "ok", f"Only this machine can connect to {plan.host}.")
    if has_key:
        detail = f"It listens on {plan.host}, and its /v1 routes need the API key."
        return Check("exposure", "ok", detail)
    detail = f"It listens on {plan.host} with no API key: whoever reaches it can use it."
    return Check("exposure", "warn", detail, "Set VLLM_API_KEY.")


def port(plan: Plan) -> Check:
    """vLLM shares its port with another vLLM without a word, and the two split the requests."""
    family = socket.AF_INET6 if ":" in plan.host else socket.AF_INET
    try:
        socket.create_server((plan.host, plan.port), family=family).close()
    except (OSError, TypeError) as error:
        detail = f"Can't listen on {plan.host}, port {plan.port}: {error}."
        return Check("port", "fail", detail, "Stop what uses it, or pass another --port or --host.")
    return Check("port", "ok", f"{plan.port} is free.")


def _gpus(plan: Plan) -> Check:
    device, needed = plan.device, memory.need(plan.checkpoint, plan.flags).gpus
    if (have := device.count or int(device.is_apu)) and needed > have:
        return Check(
            "gpu",
            "fail",
            f"The model is spread over {needed} GPUs, and there is {have} {device.arch}.",
            f"Choose a smaller model, or pass -- --tensor-parallel-size {have}.",
        )
    if not device.count:
        detail = f"No {device.arch or 'AMD'} GPU was found on this machine."
        return Check("gpu", "warn", detail, "To serve here, see what rocmbuild doctor says.")
    return Check("gpu", "ok", f"{device.count} x {device.arch}.")


def _number_format(plan: Plan, known: Knowledge) -> Check:
    arch, asked = plan.device.arch, flag.text(plan.flags, "quantization")
    used = "fp8" if "fp8" in asked else plan.checkpoint.quantization
    if not arch:
        return Check("format", "skip", "There is no GPU to compare it with.")
    if arch not in known.fp8_archs:
        if used == "fp8":
            fix = "Take the model's 16-bit or 4-bit (GPTQ, AWQ) checkpoint."
            return Check("format", "fail", f"The weights are FP8, which {arch} lacks.", fix)
        if flag.text(plan.flags, "kv-cache-dtype").startswith("fp8"):
            detail = f"{arch} has no FP8. vLLM accepts an FP8 KV cache there, but it is untested."
            return Check("format", "warn", detail, "Leave out --kv-cache-dtype.")
    if used not in (None, "fp8", "gptq", "awq"):
        return Check("format", "skip", f"Whether {arch} runs {used} is left to vLLM.")
    if not (used or plan.checkpoint.architectures):
        return Check("format", "skip", "The model's config.json was not read.")
    return Check("format", "ok", f"vLLM has kernels for {used or 'unquantized'} weights on {arch}.")


def _memory(plan: Plan) -> Check:
    need, device = memory.need(plan.checkpoint, plan.flags), plan.device
    if not plan.checkpoint.weights:
        return Check("memory", "skip", "The size of the weights is unknown.")
    kv = (
        f"{_gib(need.kv)} of KV cache for {need.length} tokens"
        if need.kv
        else "no KV cache counted"
    )
    detail = (
        f"It needs {_gib(need.least)}{' on each GPU' if need.gpus > 1 else ''}, with"
        f" {_gib(need.weights)} of weights and {kv} (by {plan.checkpoint.source})"
    )
    if not device.memory:
        return Check("memory", "skip", f"{detail}; the GPU's memory is unknown.")
    share = flag.number(plan.flags, "gpu-memory-utilization") or memory.MOST_SHARE
    budget = device.memory * share
    detail += f"; it may use {_gib(budget)} of {_gib(device.memory)}."
    if need.least > budget:
        ways = []
        if need.least <= device.memory * memory.MOST_SHARE:
            ways.append(f"It fits with -- --gpu-memory-utilization {memory.MOST_SHARE}.")
        if length := need.longest(budget):
            ways.append(f"It fits with -- --max-model-len {length}.")
        if device.count > need.gpus:
            ways.append(f"-- --tensor-parallel-size {device.count} would use all the GPUs.")
        if device.is_apu:
            ways.append("rocmbuild doctor shows whether the GPU can be given more memory.")
        return Check("memory", "fail", detail, " ".join(ways) or "Choose a smaller model.")
    if device.is_apu and share > memory.MOST_SHARE:
        fix = f"Keep --gpu-memory-utilization to {memory.MOST_SHARE}: the system needs the rest."
        return Check("memory", "warn", detail, fix)
    return Check("memory", "ok", detail)


def _gib(size: float) -> str:
    return f"{size / GIB:.1f} GiB"
