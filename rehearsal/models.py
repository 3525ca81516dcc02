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
from rehearsal.places import CHECKOUT, HOME, say
from rehearsal.servers import SMALL_MODEL, require
from rocmbuild import files, process
from rocmbuild.models import recipes
from rocmbuild.models.recipes import Recipe
from rocmbuild.process import Task
from rocmbuild.serving import media, preflight, smoke
from rocmbuild.serving.client import Client
from rocmbuild.serving.device import Device
from rocmbuild.verify import answer, twins
from rocmbuild.verify.probing import Prober

_LARGEST_STRIX_HALO = Device("gfx1151", is_apu=True, count=1, memory=108 << 30)
_SECONDS = 3600
_SMALL = (
    *("--enforce-eager", "--max-model-len=2048", "--kv-cache-memory-bytes=128M"),
    '--override-generation-config={"max_new_tokens": 24}',
)
# vLLM starts by running a whole step of tokens, and of pictures. A step has to hold smoke's video,
# and with prefix caching one block of the KV cache.
_STEP, _STEP_WITH_PREFIX_CACHING = 640, 1056
_PICTURE = {"width": 224, "height": 224}
# The larger models have more query heads to a KV head, and so larger blocks in the KV cache.
_HEADS = {
    "27b": {"num_attention_heads": 6, "linear_num_value_heads": 12},
    "35b": {"num_attention_heads": 8, "linear_num_key_heads": 8, "linear_num_value_heads": 16},
}


def serve_twin(recipe: Recipe, prober: Prober, out: Path) -> None:
    twin = twins.load()[recipe.architecture or ""]
    heads = next((heads for size, heads in _HEADS.items() if size in recipe.name), {})
    checkpoint, reference = prober.ask(
        "rehearsal.in_build.make_twin",
        tuple[str, str],
        twin=msgspec.to_builtins(twin) | {"text": twin.text | heads},
        quantization=recipe.quantization,
        folder=str(out),
    )
    kinds = ("text",) if recipe.flags.get("language-model-only") else twin.requests
    counts = msgspec.convert(recipe.flags.get("limit-mm-per-prompt", {}), dict[str, int])
    limits = {kind: _PICTURE | {"count": counts.get(kind, 1)} for kind in kinds[1:]}
    if "video" in limits:
        limits["video"]["num_frames"] = 8
    step = _STEP_WITH_PREFIX_CACHING if recipe.flags.get("enable-prefix-caching") else _STEP
    sizes = [*_SMALL, f"--max-num-batched-tokens={step}"]
    sizes += [f"--limit-mm-per-prompt={json.dumps(limits)}"] if limits else []
    arguments = [recipe.name, f"--model={checkpoint}", f"--venv={prober.venv}"]
    with servers.server(arguments, sizes, out / "server.log") as (_, url):
        # A twin's answers are nonsense, at which smoke only warns.
        answered = {name for name, status in _smoke(url).items() if status in ("ok", "warn")}
        wanted = {"models", "completion", "chat", "thinking", *kinds[1:]}
        require(answered == wanted, f"{recipe.name} answers smoke's {', '.join(sorted(wanted))}")
        _compare(recipe.name, twin.architecture, reference, kinds, url, prober, out)


def serve_real_model(prober: Prober, out: Path) -> None:
    arguments = [SMALL_MODEL, f"--venv={prober.venv}"]
    sizes = [*_SMALL, "--max-num-batched-tokens=64"]
    with servers.server(arguments, sizes, out / "server.log") as (_, url):
        statuses = _smoke(url)
        require(statuses["chat"] == "ok", f"{SMALL_MODEL} says that the capital of France is Paris")
        require("fail" not in statuses.values(), f"{SMALL_MODEL} passes smoke")
        _compare(SMALL_MODEL, "LlamaForCausalLM", SMALL_MODEL, ["text"], url, prober, out)


def _smoke(url: str) -> dict[str, str]:
    checks = servers.ask("smoke", f"--url={url}", f"--timeout={_SECONDS}")["checks"]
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
        "image": smoke.media_body(model, "image", media.image(), question),
        "video": smoke.media_body(model, "video", media.video(), question),
    }
    files.write(out / "bodies.json", json.dumps({kind: bodies[kind] for kind in kinds}))
    compared = prober.ask(
        "rehearsal.in_build.compare_server",
        dict[str, answer.Comparison],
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


def main() -> None:
    known = recipes.load()
    names = [
        *preflight.fitting(known.values(), _LARGEST_STRIX_HALO, recipes.knowledge()),
        "smollm2",
    ]
    parser = argparse.ArgumentParser(prog="scripts/rehearse-models", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(names)}")
    current = Path(os.environ["ROCMBUILD_WORK_DIR"], "current")
    parser.add_argument("--venv", type=Path, default=current, help="default: the rehearsal's build")
    parser.add_argument("--out", type=Path, default=HOME / "models", help="the twins and the logs")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"{', '.join(sorted(unknown))} is none of {', '.join(names)}")
    if not (options.venv / "bin/vllm").exists():
        parser.error(f"{options.venv} has no vLLM; run scripts/rehearse --no-tests first")
    env = {"PYTHONPATH": str(CHECKOUT)} | process.inherited("HF_*")
    prober = Prober(Task(), options.venv.resolve(), env)

    def serve(name: str) -> None:
        out = files.fresh(options.out.absolute() / name)
        if name in known:
            serve_twin(known[name], prober, out)
        else:
            serve_real_model(prober, out)

    # A server spends most of its time on one core, in Python and in Triton's compiler.
    with ThreadPoolExecutor(2) as pool:
        runs = {name: pool.submit(serve, name) for name in options.names or names}
    failures = [f"{name}: {run.exception()}" for name, run in runs.items() if run.exception()]
    require(not failures, "\n".join([f"all {len(runs)} models passed", *failures]))
    say(f"the logs are in {options.out}")


if __name__ == "__main__":
    main()
