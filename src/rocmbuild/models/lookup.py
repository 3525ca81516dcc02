"""Look up the model that a user names: a recipe, a hub id or a folder."""

import os
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.errors import UsageError, suggest
from rocmbuild.models import checkpoints
from rocmbuild.models.recipes import Recipe, for_another_model

_SETTINGS = ("flags", "env", "why", "on", "candidate")


def name_of(recipe: Recipe, recipes: Mapping[str, Recipe]) -> str:
    """Return the name by which --only-for takes the recipe's model."""
    is_listed = recipe.name in recipes and recipes[recipe.name].model == recipe.model
    return recipe.name if is_listed else recipe.model


def find_recipe(name: str, model: str | None, recipes: Mapping[str, Recipe]) -> Recipe:
    """Return the recipe whose name or model is `name`, or else an empty recipe.

    `model`, if given, replaces the recipe's model.
    """
    by_model = {recipe.model.lower(): recipe for recipe in reversed(list(recipes.values()))}
    recipe = recipes.get(name.lower()) or by_model.get(name.lower())
    if not recipe:
        if "/" not in name and not name.lower().endswith(".gguf") and not Path(name).exists():
            raise UsageError(
                f"{name} is not a recipe, a folder, or a model id such as Qwen/Qwen3.5-4B.",
                suggest(name.lower(), recipes),
            )
        recipe = Recipe(name=name, model=name)
    chosen = model or recipe.model
    if not checkpoints.is_hub_id(chosen):
        chosen = os.path.normpath(files.expand(chosen).absolute())
    if not _is_same(chosen, recipe.model):
        recipe = for_another_model(recipe)
    if checkpoints.is_hub_id(chosen) and chosen != recipe.model:
        # Another model, of which this recipe's figures say nothing.
        other = by_model.get(chosen.lower()) or Recipe(name=name, model=chosen)
        recipe = replace(other, name=recipe.name, **{n: getattr(recipe, n) for n in _SETTINGS})
    elif chosen != recipe.model and checkpoints.is_hub_id(recipe.model):
        # Clients go on asking for the same name, wherever the files are.
        recipe = replace(recipe, flags={"served-model-name": recipe.model, **recipe.flags})
    return replace(recipe, model=chosen)


def _is_same(chosen: str, model: str) -> bool:
    if checkpoints.is_hub_id(model):
        return chosen.lower() == model.lower()
    return chosen == os.path.normpath(files.expand(model).absolute())
