"""Checks that catch a failure before the server spends minutes on starting."""

import os
import socket
from collections.abc import Iterable
from pathlib import Path

from rocmbuild.checks import Check, passed
from rocmbuild.host.resources import GIB
from rocmbuild.models.recipes import Recipe, ServingCatalogue
from rocmbuild.process import Task
from rocmbuild.serving import flags as flag
from rocmbuild.serving import memory
from rocmbuild.serving import plan as plans
from rocmbuild.serving.device import Device
from rocmbuild.serving.plan import Plan
from rocmbuild.stacks.releases import OLDEST, is_among
from rocmbuild.verify.probing import ProbeFailed, Prober


def architecture(plan: Plan, venv: Path | None, vllm: str | None = None) -> Check:
    """Check that the build supports the model's architecture. `vllm` is the version in `venv`."""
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
    oldest = release_needed(plan.recipe, vllm)
    build = f"To build a vLLM that does, run `rocmbuild all --vllm {oldest or 'latest'}`."
    if not (found := [name for name in wanted if name in known]):
        detail = f"The build doesn't know {' or '.join(wanted)}."
        fix = build if oldest else f"{build} Or try -- --model-impl transformers."
        return Check("architecture", "fail", detail, fix)
    if oldest and vllm:
        detail = f"The build knows {found[0]}, but only vLLM {oldest} or later runs this recipe."
        return Check("architecture", "fail", detail, build)
    return Check("architecture", "ok", f"The build knows {found[0]}.")


def release_needed(recipe: Recipe, vllm: str | None) -> str | None:
    """Return the oldest release that runs the recipe, unless the version `vllm` is that new."""
    oldest = recipe.oldest_vllm
    return oldest if oldest and not is_among(vllm or OLDEST, f">={oldest}") else None


def fit(plan: Plan, known: ServingCatalogue) -> list[Check]:
    checks = [_gpus(plan), _number_format(plan, known), _memory(plan)]
    if flag.is_on(plan.flags, "enable-auto-tool-choice") and "tool-call-parser" not in plan.flags:
        detail = "vLLM refuses --enable-auto-tool-choice without a parser for the model's calls."
        checks.append(Check("tools", "fail", detail, "Add -- --tool-call-parser NAME."))
    hip, cuda = (os.environ.get(f"{api}_VISIBLE_DEVICES") for api in ("HIP", "CUDA"))
    if hip and cuda and hip != cuda:
        detail = f"HIP_VISIBLE_DEVICES={hip} and CUDA_VISIBLE_DEVICES={cuda}, which vLLM refuses."
        checks.append(Check("devices", "fail", detail, "Unset CUDA_VISIBLE_DEVICES."))
    if 0 < plan.checkpoint.length < (asked := flag.number(plan.flags, "max-model-len")):
        detail = (
            f"--max-model-len is {asked:.0f}, and the model has {plan.checkpoint.length} positions."
            " vLLM refuses that unless the model scales its positions."
        )
        checks.append(Check("length", "warn", detail, "Lower -- --max-model-len."))
    return checks + [_machines(plan)] * (plan.machines > 1)


def fitting(recipes: Iterable[Recipe], device: Device, known: ServingCatalogue) -> list[str]:
    """Return the names of the recipes that fail no check on `device`."""
    sized = (plans.sized(plans.make(recipe, device, known), None) for recipe in recipes)
    return [plan.recipe.name for plan in sized if passed(fit(plan, known))]


def port(plan: Plan) -> Check:
    """Check that the port is free.

    vLLM silently shares its port with another vLLM, and the two then split the requests.
    """
    family = socket.AF_INET6 if ":" in plan.host else socket.AF_INET
    try:
        socket.create_server((plan.host, plan.port), family=family).close()
    except (OSError, TypeError) as error:
        detail = f"Can't listen on {plan.host}, port {plan.port}: {error}."
        return Check("port", "fail", detail, "Stop what uses it, or pass another --port or --host.")
    return Check("port", "ok", f"{plan.port} is free.")


def _machines(plan: Plan) -> Check:
    machines, gpus = plan.machines, memory.need(plan.checkpoint, plan.flags).gpus
    if gpus * max(1, flag.number(plan.flags, "data-parallel-size")) % machines:
        detail = f"The model is spread over {gpus} GPUs, which {machines} machines can't share."
        return Check("machines", "fail", detail, f"Add -- --pipeline-parallel-size {machines}.")
    if not 0 <= flag.number(plan.flags, "node-rank") < machines:
        detail = f"--node-rank has to be from 0 to {machines - 1}."
        return Check("machines", "fail", detail, "Give each machine its own number.")
    if not (first := flag.text(plan.flags, "master-addr")):
        detail = "The machines can't find each other without --master-addr."
        return Check("machines", "fail", detail, "Give every machine the first machine's address.")
    detail = (
        f"The link between the {machines} machines, through {first}, is neither authenticated nor"
        " encrypted. Whoever can reach it can run code on them, and VLLM_API_KEY doesn't cover it."
    )
    return Check("machines", "warn", detail, "Use a cable or a network that only they share.")


def _gpus(plan: Plan) -> Check:
    device, needed = plan.device, memory.need(plan.checkpoint, plan.flags).gpus
    have = (device.count or int(device.is_apu)) * plan.machines
    where = f" on the {plan.machines} machines" if plan.machines > 1 else ""
    if have and needed > have:
        return Check(
            "gpu",
            "fail",
            f"The model is spread over {needed} GPUs, and there is {have} {device.arch}{where}.",
            f"Choose a smaller model, or pass -- --tensor-parallel-size {have}.",
        )
    if not device.count:
        detail = f"No {device.arch or 'AMD'} GPU was found on this machine."
        return Check("gpu", "warn", detail, "To serve here, see what rocmbuild doctor says.")
    return Check("gpu", "ok", f"{have} x {device.arch}{where}.")


def _number_format(plan: Plan, known: ServingCatalogue) -> Check:
    arch, asked = plan.device.arch, flag.text(plan.flags, "quantization")
    used = "fp8" if "fp8" in asked else plan.checkpoint.quantization
    if plan.checkpoint.has_zero_points:
        detail = "The weights are GPTQ with sym=false, which vLLM refuses."
        return Check("format", "fail", detail, "Take a symmetric GPTQ checkpoint, or an AWQ one.")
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
