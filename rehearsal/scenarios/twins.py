"""Run the answer check on a twin of each architecture and number format among the recipes.

Each twin has to pass with an error under half of the limit.
"""

import argparse
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from rehearsal.places import HOME, say
from rehearsal.servers import require
from rehearsal.standins import recipe_twins
from rocmbuild import process
from rocmbuild.host.view import HostView
from rocmbuild.models import recipes
from rocmbuild.models.recipes import Recipe
from rocmbuild.process import Task
from rocmbuild.serving import preflight, setup
from rocmbuild.verify import answer, devices, gpu, twins
from rocmbuild.verify.probing import Prober
from rocmbuild.verify.replies import LIMIT
from rocmbuild.verify.subject import Findings

OUT = HOME / "twin-answers"


def distinct_recipes(vllm: str) -> dict[str, Recipe]:
    """Return the first recipe of each kind that the release runs. The emulator has no FP8."""
    found: dict[object, Recipe] = {}
    for recipe in recipes.load().values():
        if recipe.quantization != "fp8" and not preflight.release_needed(recipe, vllm):
            dtype = recipe_twins.number_format(recipe)["dtype"]
            found.setdefault((recipe.architecture, recipe.quantization, dtype), recipe)
    return {recipe.name: recipe for recipe in found.values()}


def main() -> None:
    venv = Path(os.environ["ROCMBUILD_WORK_DIR"], "current").resolve()
    versions = {name: setup.installed(venv, name) or "" for name in ("vllm", "torch")}
    require(versions["vllm"], f"{venv} has vLLM")
    known = distinct_recipes(versions["vllm"])
    # The twins that no recipe has are there for --check-model.
    others = twins.load().keys() - {recipe.architecture for recipe in recipes.load().values()}
    known |= {name: Recipe(name=name, model="", architecture=name) for name in sorted(others)}
    parser = argparse.ArgumentParser(prog="scripts/rehearse-twins", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: {', '.join(known)}")
    names = parser.parse_args().names or list(known)
    if unknown := set(names) - known.keys():
        parser.error(f"{', '.join(sorted(unknown))} is none of {', '.join(known)}")
    found = devices.find(Prober(Task(), venv), HostView(), (), gpu.SECONDS, versions)
    if isinstance(found, devices.NoDevice):
        raise SystemExit(found.detail)

    def check(name: str) -> bool:
        recipe, findings = known[name], Findings("answer")
        twin = recipe_twins.twin_of(recipe)
        if recipe.quantization and recipe.flags.get("language-model-only"):
            # No number format changes the vision tower, which the 16-bit twin has run.
            twin = replace(twin, placeholders={})
        with (OUT / f"{name}.log").open("w", 1) as log, tempfile.TemporaryDirectory() as caches:
            env = recipe_twins.ENV | process.inherited("TRITON_CACHE_DIR")
            env |= dict.fromkeys(("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR"), caches)
            error, summary = answer.ask(
                *(Prober(Task(log), venv, env), twin, found[0], findings),
                graphs=False,
                probe="rehearsal.probes.recipe_answer",
                **recipe_twins.number_format(recipe),
            )
        result = findings.check(summary)
        say(f"{name}, {recipe.quantization or 'bfloat16'}: {result.status}: {result.detail}")
        return result.status == "ok" and error < LIMIT / 2

    OUT.mkdir(exist_ok=True)
    # A twin spends most of its time on one core, in Python and in Triton's compiler.
    with ThreadPoolExecutor(2) as pool:
        bad = [name for name, good in zip(names, pool.map(check, names), strict=True) if not good]
    require(not bad, "\n".join([f"all {len(names)} twins stay under half of the limit", *bad]))


if __name__ == "__main__":
    main()
