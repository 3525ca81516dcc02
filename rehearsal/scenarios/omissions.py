"""Run the twins of the recipes through builds that leave kernels out, and one that has them all.

With each attention back end, every log-probability has to be the same to the last digit. The builds
are of the release --vllm, and further arguments go to rocmbuild.
"""

import argparse
import math
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from rehearsal.places import CACHE, CHECKOUT, HOME
from rehearsal.servers import ask, require
from rehearsal.standins import recipe_twins
from rocmbuild import files
from rocmbuild.kernels import families, selection
from rocmbuild.models import recipes
from rocmbuild.models.recipes import Recipe
from rocmbuild.process import Task
from rocmbuild.serving.preflight import release_needed
from rocmbuild.settings import Settings
from rocmbuild.verify import answer
from rocmbuild.verify.prober import Prober

OUT = HOME / "omissions"
_OWN_BACKEND = "ROCM_RDNA_ATTN"
_ENV = {
    "PYTHONPATH": str(CHECKOUT),
    "TRITON_CACHE_DIR": str(CACHE / "triton/checks"),
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "TORCHDYNAMO_DISABLE": "1",
}
# The real models' value heads in linear attention, by their query heads. With the attention heads,
# they decide the page size, for which gfx1151's own attention is compiled.
_LINEAR_HEADS = {8: 16, 16: 32, 24: 48}


class Answers(Struct):
    steps: list[dict[str, float]]
    own_attention_launches: int
    refusal: str = ""
    """vLLM's reason, if the back end can't run this model."""


def build(name: str, flags: Sequence[str], skip: str = "*") -> Path:
    out = f"--out={OUT}/wheelhouse"
    answer = ask("all", f"--name={name}", f"--skip-gpu-test={skip}", out, *flags)
    require(answer["ok"], f"the build {name} is made")
    return Path(answer["venv"])


def only_for_builds(names: Sequence[str], flags: Sequence[str]) -> dict[str, Path]:
    """Return each recipe's --only-for build. Recipes that need the same families share a build.

    These builds run the `gpu` check too, which calls the kept kernels that no twin reaches.
    """
    groups: dict[object, list[str]] = {}
    for name in names:
        models = selection.read([name], Settings(), ["gfx1151"], OUT)
        groups.setdefault(tuple(families.unused_by(models)), []).append(name)
    # The twins take the place of `answer`. The variable names the tests that can't be emulated.
    skip = f"{os.environ['ROCMBUILD_SKIP_GPU_TEST']},answer"
    found: dict[str, Path] = {}
    for group in groups.values():
        only_for = [f"--only-for={name}" for name in group]
        found |= dict.fromkeys(group, build(f"only-{group[0]}", [*flags, *only_for], skip))
    return found


def make_twin(recipe: Recipe, venv: Path) -> str:
    """Make a twin with all of the real model's heads, and return its folder."""
    twin, (size, queries, kv) = (
        answer.load_twins()[recipe.architecture or ""],
        recipe.heads or (256, 16, 2),
    )
    heads = {"head_dim": size, "num_attention_heads": queries, "num_key_value_heads": kv}
    if "linear_num_key_heads" in twin.text:
        heads |= {"linear_num_key_heads": 16, "linear_num_value_heads": _LINEAR_HEADS[queries]}
    if recipe.full_attention_heads:
        heads["num_global_key_value_heads"] = recipe.full_attention_heads[2]
    if recipe.name == "minicpm-v-4.7-35b-a3b-4bit":
        # With 20 or fewer, vLLM 0.36.0 batches rows by expert, which it never does for the real
        # model's 256, and then reads an unwritten index for each padding token.
        heads["num_experts"] = 24
    folder = files.fresh(OUT / recipe.name)
    return recipe_twins.make(recipe, Prober(Task(), venv, _ENV), folder, heads)[0]


def backends_of(version: str) -> list[str]:
    """Return the attention back ends that `tune` chooses among."""
    target = recipes.Target("gfx1151", version)
    tried = (one for one in recipes.serving_catalogue().candidate if one.applies_to(target))
    return [str(one.flags["attention-backend"]) for one in tried if one.group == "attention"]


def answers(recipe: Recipe, twin: str, backend: str, build_name: str, venv: Path) -> Answers:
    with (OUT / recipe.name / f"{backend}-{build_name}.log").open("w") as log:
        return Prober(Task(log), venv, _ENV).ask(
            "rehearsal.probes.exact_answers",
            Answers,
            seconds=3600,
            folder=twin,
            architecture=recipe.architecture,
            backend=backend,
        )


def compare(recipe: Recipe, backends: Sequence[str], builds: dict[str, Path]) -> None:
    """The first of `builds` has every kernel."""
    whole, *pruned = builds
    twin = make_twin(recipe, builds[whole])
    for backend in backends:
        got = {name: answers(recipe, twin, backend, name, venv) for name, venv in builds.items()}
        # serve's default has to run every model. The others may refuse one, in every build alike.
        if (refusal := got[whole].refusal) and backend != "TRITON_ATTN":
            alike = all(one == got[whole] for one in got.values())
            require(alike, f"{recipe.name} with {backend}: every build refuses, for {refusal}")
            continue
        numbers = [number for step in got[whole].steps for number in step.values()]
        require(len(set(numbers)) > 10 and all(map(math.isfinite, numbers)), "the twin answers")
        own = f", {got[whole].own_attention_launches} launches" if backend == _OWN_BACKEND else ""
        if backend == _OWN_BACKEND and "Qwen3_5" in (recipe.architecture or ""):
            require(got[whole].own_attention_launches, f"{backend} has kernels for {recipe.name}")
        for name in pruned:
            claim = (
                f"{recipe.name} with {backend}{own}: {name} gives {whole}'s {len(numbers)} numbers"
            )
            require(got[name] == got[whole], claim)


def one_core_each() -> ThreadPoolExecutor:
    """On several cores the emulator's workgroups end in any order, and so sums do too."""
    cores = sorted(os.sched_getaffinity(0))[:4]
    return ThreadPoolExecutor(
        len(cores), initializer=lambda: os.sched_setaffinity(0, [cores.pop()])
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    known = recipe_twins.distinct_recipes(by_heads=True)
    parser.add_argument(
        "--recipes",
        nargs="+",
        choices=known,
        default=[*known],
        metavar="RECIPE",
        help=f"default: {', '.join(known)}",
    )
    parser.add_argument("--backends", nargs="+", help="default: those that tune tries")
    parser.add_argument(
        "--only-for",
        nargs="*",
        choices=known,
        metavar="RECIPE",
        help="the recipes that also get such a build",
    )


def run(options: argparse.Namespace) -> None:
    known = recipes.load()
    options.recipes = [n for n in options.recipes if not release_needed(known[n], options.vllm)]
    flags = [f"--vllm={options.vllm}", *options.more]
    own = options.recipes if options.only_for is None else options.only_for
    builds = {"default": build("default", flags)}
    alone = only_for_builds(own, flags)
    builds = {"all-kernels": build("all-kernels", [*flags, "--all-kernels"]), **builds}
    backends = options.backends or backends_of(options.vllm)

    def compare_one(name: str) -> None:
        compare(
            known[name], backends, builds | ({"only-for": alone[name]} if name in alone else {})
        )

    with one_core_each() as pool:
        runs = {name: pool.submit(compare_one, name) for name in options.recipes}
    failures = [f"{name}: {one.exception()}" for name, one in runs.items() if one.exception()]
    require(not failures, "\n".join([f"all {len(runs)} twins answer alike", *failures]))
