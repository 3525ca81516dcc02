"""Rules for the names and types in the source."""

import ast
import collections
import importlib
import re

import pytest

from tests.user import CHECKOUT

# The probes run beside torch and vLLM, whose objects have no types here.
SOURCES = [f for f in (CHECKOUT / "src/rocmbuild").rglob("*.py") if "probes" not in f.parts]


def test_these_names_each_mean_one_thing():
    nodes = (node for file in SOURCES for node in ast.parse(file.read_text()).body)
    classes = collections.Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    counts = {name: classes[name] for name in ("Recipe", "Manifest", "Knowledge", "Report")}
    assert counts == {"Recipe": 1, "Manifest": 1, "Knowledge": 0, "Report": 0}


def test_only_a_private_function_takes_or_returns_an_untyped_table():
    found = []
    for file in SOURCES:
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.FunctionDef):
                node.body = []
            is_private = getattr(node, "name", "").startswith("_")
            if not is_private and re.search(r"\[str, Any\]", ast.unparse(node)):
                found.append(f"{file.name}:{node.lineno}")
    assert not found


@pytest.mark.parametrize(
    ("module", "former", "name"),
    [
        ("diagnose", "Report", "Diagnosis"),
        ("doctor.knowledge", "Knowledge", "HostCatalogue"),
        ("doctor.report", "Report", "Examination"),
        ("host.saved", "Manifest", "SavedHost"),
        ("models.recipes", "Knowledge", "ServingCatalogue"),
        ("serving.bench", "Report", "BenchResult"),
        ("wheelhouse.lock", "Recipe", "LockedBuild"),
        ("wheelhouse.lock", "read_recipe", "read_locked_build"),
    ],
)
def test_a_former_name_still_works(module, former, name):
    found = importlib.import_module(f"rocmbuild.{module}")
    assert getattr(found, former) is getattr(found, name)
