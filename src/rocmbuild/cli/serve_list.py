"""`rocmbuild serve --list`."""

from collections.abc import Mapping
from pathlib import Path

from rocmbuild.cli.common import Call
from rocmbuild.errors import UsageError
from rocmbuild.models.recipes import Recipe
from rocmbuild.serving import preflight
from rocmbuild.serving.memory import ServerGpus
from rocmbuild.serving.preflight import installed
from rocmbuild.serving.request import ServerInputs, by_recipe
from rocmbuild.ui.messages import say, show_table

_LACKS = {
    "files": "its files",
    "gpu": "more GPUs",
    "format": "FP8",
    "memory": "more memory",
    "kernels": "other kernels",
    "tools": "a tool parser",
    "devices": "other variables",
    "machines": "other flags",
}


def show(call: Call, listed: Mapping[str, Recipe], gpu: ServerGpus, venv: Path | None) -> None:
    needs = {name: _needs(by_recipe(r, listed, gpu, venv)) for name, r in listed.items()}
    call.answer.update(recipes=list(listed.values()), needs=needs)
    fits = "yes" if gpu.memory and venv else "maybe"
    rows = [
        (
            recipe.name,
            f"{recipe.weights_gb:g} GB" if recipe.weights_gb else "",
            f"needs {', '.join(needs[name])}" if needs[name] else fits,
            recipe.model,
        )
        for name, recipe in listed.items()
    ]
    show_table(("Recipe", "Weights", "Fits here", "Model"), rows)
    say()
    if not gpu.memory:
        say("No AMD GPU was found, so memory wasn't checked.")
    if not venv:
        say("There is no build yet, so the default vLLM release was assumed.")
    say("For the reason and the fix, run: rocmbuild serve RECIPE --dry-run")


def _needs(setup: ServerInputs) -> list[str]:
    """Return what this machine and build lack for the recipe, going by the recipe's figures."""
    try:
        checks = setup.quick_checks(setup.plan())
    except UsageError:
        return ["other flags"]
    release = preflight.release_needed(setup.recipe, installed(setup.venv, "vllm"))
    failed = [_LACKS[check.id] for check in checks if check.status == "fail"]
    return failed + [f"vLLM {release}"] * bool(release)
