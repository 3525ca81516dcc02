"""Serve the twin of each recipe, and one real model, on the emulated GPU.

Each has to answer `rocmbuild smoke`, and to give the log-probabilities that transformers gives.
"""

import argparse
import json
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from rehearsal import servers
from rehearsal.arguments import one_of
from rehearsal.places import HOME, say
from rehearsal.servers import SMALL_MODEL, require
from rehearsal.standins import recipe_twins
from rocmbuild import files, process
from rocmbuild.models import recipes
from rocmbuild.models.recipes import Recipe
from rocmbuild.process import Task
from rocmbuild.serving import preflight, smoke
from rocmbuild.serving.client import Client
from rocmbuild.verify import answer
from rocmbuild.verify.answer import Reply
from rocmbuild.verify.prober import Prober

_SECONDS = 3600
SMALL = ("--enforce-eager", "--max-model-len=2048", "--kv-cache-memory-bytes=128M")
# vLLM starts by running a whole step of tokens, and of pictures. A step has to hold smoke's video.
_STEP = 640
_PICTURE = {"width": 224, "height": 224}
# The larger models have more query heads to a KV head.
_HEADS = {
    "27b": {"num_attention_heads": 12, "linear_num_value_heads": 6},
    "35b": {"num_attention_heads": 16},
}


def make_twin(
    recipe: Recipe, prober: Prober, out: Path, always_calls: bool = False
) -> tuple[str, str]:
    heads = next((heads for size, heads in _HEADS.items() if size in recipe.name), {})
    return recipe_twins.make(recipe, prober, out, heads, always_calls)


def kinds_of(recipe: Recipe) -> tuple[str, ...]:
    twin = answer.load_twins()[recipe.architecture or ""]
    return ("text",) if recipe.flags.get("language-model-only") else twin.requests


def small_flags(recipe: Recipe) -> list[str]:
    """Return the flags with which the emulated GPU starts the recipe's twin in minutes."""
    counts = msgspec.convert(recipe.flags.get("limit-mm-per-prompt", {}), dict[str, int])
    limits = {kind: _PICTURE | {"count": counts.get(kind, 1)} for kind in kinds_of(recipe)[1:]}
    if "video" in limits:
        limits["video"]["num_frames"] = 8
    is_plain = "linear_num_key_heads" not in answer.load_twins()[recipe.architecture or ""].text
    sizes = [*SMALL, f"--max-num-batched-tokens={64 if is_plain else _STEP}"]
    # A twin could otherwise fill a forced tool call with spaces until its tokens ran out.
    sizes += ["--structured-outputs-config.backend=xgrammar"]
    sizes += ["--structured-outputs-config.disable_any_whitespace=true"]
    # The real Qwen4 has a tokenizer class that writes prompts, and its twin has only a template.
    sizes += ["--tokenizer-mode=hf"] * recipe.name.startswith("qwen4")
    if recipe.architecture == "GptOssForCausalLM":  # Asked for a call, its twin thinks for ever.
        sizes.append('--override-generation-config={"max_new_tokens": 24}')
    sizes += ["--tensor-parallel-size=1"] * ("tensor-parallel-size" in recipe.flags)
    return sizes + [f"--limit-mm-per-prompt={json.dumps(limits)}"] * bool(limits)


def serve_twin(recipe: Recipe, prober: Prober, out: Path) -> None:
    (checkpoint, reference), kinds = make_twin(recipe, prober, out), kinds_of(recipe)
    arguments = [recipe.name, f"--model={checkpoint}", f"--venv={prober.venv}"]
    with servers.server(arguments, small_flags(recipe), out / "server.log") as (_, url):
        # A twin's answers are nonsense, at which smoke only warns.
        statuses = _smoke(url, 8)
        if statuses["tools"] == "fail" and recipe.architecture == "GptOssForCausalLM":
            statuses["tools"] = _call_of_second_twin(recipe, prober, files.fresh(out / "calling"))
        answered = {name for name, status in statuses.items() if status in ("ok", "warn")}
        wanted = {"models", "completion", "chat", "stream", "tools", *kinds[1:]}
        require(
            answered >= wanted and "fail" not in statuses.values(),
            f"{recipe.name} answers smoke's {', '.join(sorted(wanted | answered))}",
        )
        _compare(recipe.name, recipe.architecture or "", reference, kinds, url, prober, out)


def _call_of_second_twin(recipe: Recipe, prober: Prober, out: Path) -> str:
    """tool_choice can't make gpt-oss call at once, so serve a twin that always calls the tool."""
    checkpoint, _ = make_twin(recipe, prober, out, always_calls=True)
    arguments = [recipe.name, f"--model={checkpoint}", f"--venv={prober.venv}"]
    with servers.server(arguments, small_flags(recipe), out / "server.log") as (_, url):
        client = Client(url, _SECONDS)
        return smoke.Smoke(client, client.model(None).id, None, None).tools()[0]


def serve_real_model(prober: Prober, out: Path) -> None:
    arguments = [SMALL_MODEL, f"--venv={prober.venv}"]
    sizes = [*SMALL, "--max-num-batched-tokens=64"]
    with servers.server(arguments, sizes, out / "server.log") as (_, url):
        statuses = _smoke(url, 24)
        require(statuses["chat"] == "ok", f"{SMALL_MODEL} says that the capital of France is Paris")
        require("fail" not in statuses.values(), f"{SMALL_MODEL} passes smoke")
        _compare(SMALL_MODEL, "LlamaForCausalLM", SMALL_MODEL, ["text"], url, prober, out)


def _smoke(url: str, tokens: int) -> dict[str, str]:
    limits = f"--timeout={_SECONDS}", f"--max-tokens={tokens}"
    checks = servers.ask("smoke", f"--url={url}", *limits)["checks"]
    return {check["id"]: check["status"] for check in checks}


def _compare(
    name: str,
    architecture: str,
    reference: str,
    kinds: Sequence[str],
    url: str,
    prober: Prober,
    out: Path,
) -> None:
    model, question = Client(url, _SECONDS).model(None).id, "What colour is the square?"
    bodies = {
        "text": smoke.chat_body(model, question),
        "image": smoke.media_body(model, "image", smoke.sample_image(), question),
        "video": smoke.media_body(model, "video", smoke.sample_video(), question),
    }
    files.write(out / "bodies.json", json.dumps({kind: bodies[kind] for kind in kinds}))
    compared = prober.ask(
        "rehearsal.probes.server_comparison",
        dict[str, Reply],
        seconds=_SECONDS,
        architecture=architecture,
        folder=reference,
        url=url,
        bodies=str(out / "bodies.json"),
    )
    for kind in kinds:
        one = compared[kind]
        outcome = one.problem or f"within {one.error:.3f}"
        require(not one.problem, f"{name} matches transformers, given {kind}: {outcome}")


def _names() -> list[str]:
    # The emulated GPUs have no FP8.
    return [*(name for name, one in recipes.load().items() if one.quantization != "fp8"), "smollm2"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = _names()
    parser.add_argument(
        "names",
        nargs="*",
        type=one_of(names),
        help=f"default: those of {', '.join(names)} that the build runs",
    )
    parser.add_argument("--out", type=Path, default=HOME / "models", help="the twins and the logs")


def run(options: argparse.Namespace) -> None:
    known, names = recipes.load(), _names()
    os.environ |= recipe_twins.ENV
    prober = Prober(Task(), options.venv, recipe_twins.ENV | process.inherited("HF_*"))
    vllm = preflight.installed(options.venv, "vllm")
    names = [n for n in names if n not in known or not preflight.release_needed(known[n], vllm)]

    def serve(name: str) -> None:
        out = files.fresh(options.out.absolute() / name)
        if name in known:
            serve_twin(known[name], prober, out)
        else:
            serve_real_model(prober, out)

    # A server spends most of its time on one core, in Python and in Triton's compiler.
    with ThreadPoolExecutor(2) as pool:
        runs = {name: pool.submit(serve, name) for name in options.names or names}
    failures = [f"{name}: {one.exception()}" for name, one in runs.items() if one.exception()]
    require(not failures, "\n".join([f"all {len(runs)} models passed", *failures]))
    say(f"the logs are in {options.out}")
