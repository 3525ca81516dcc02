"""A Python that runs inside a root, and the product installed for it."""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from rehearsal.places import CHECKOUT, HOME, making
from rocmbuild import files
from rocmbuild.errors import HostError
from rocmbuild.packages.uv import Python, Uv
from rocmbuild.process import Task
from rocmbuild.shipped import shipped
from rocmbuild.sources import trees

_FOR_THE_SLOW_TESTS = ("pytest", "pytest-xdist", "setuptools")
_ASK_FOLDERS = (
    "import json, sys, sysconfig as c;"
    " print(json.dumps([sys.base_prefix, c.get_path('stdlib'), c.get_path('include')]))"
)


def add_argument(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--root-python", metavar="PYTHON", help="the Python to run in the root; default: 3.12"
    )


def choose(named: str | None) -> Python:
    """Return the Python `named`. The default is 3.12, or else the Python that runs this."""
    pyenv = map(str, Path.home().glob(".pyenv/versions/3.12.*/bin/python3.12"))
    for request in [named] if named else [*pyenv, "3.12", str(Path(sys.executable).resolve())]:
        try:
            return _visible(Uv(Task(), HOME).find_python(request))
        except HostError:
            continue
    raise SystemExit("Found no Python with its headers. Install python3-dev.")


def _visible(python: Python) -> Python:
    """A root has its own /usr and /opt, so a Python that lies there is copied out."""
    said = subprocess.check_output([python.path, "-c", _ASK_FOLDERS])
    prefix, library, headers = map(Path, json.loads(said))
    if prefix.parts[1] not in ("usr", "opt"):
        return python
    name, copy = f"python{python.version}", HOME / f"python-{files.digest(python)}"
    if not copy.exists():
        with making(copy, f"a copy of {python.path}") as draft:
            shutil.copytree(library, draft / "lib" / name, ignore_dangling_symlinks=True)
            # Debian keeps pyconfig.h in a folder for each machine type.
            for folder in (headers, *headers.parent.glob(f"*-linux-gnu/{name}")):
                shutil.copytree(folder, draft / "include" / name, dirs_exist_ok=True)
            (draft / "bin").mkdir()
            shutil.copy(python.path, draft / "bin" / name)
            for shared in prefix.glob(f"lib/lib{name}.so*"):
                shutil.copy(shared, draft / "lib")
    return Python(copy / "bin" / name, python.version)


def install_product(python: Python) -> Path:
    """rocmbuild, installed from a wheel of the checkout, with the tests' tools."""
    folders = (CHECKOUT / "src", shipped("build"), shipped("patches"))
    contents = list(map(trees.fingerprint, folders))
    key = files.digest(
        [python, contents, _FOR_THE_SLOW_TESTS, files.sha256(CHECKOUT / "pyproject.toml")]
    )
    venv, uv = HOME / "products" / key, find_uv_bin()
    if not (venv / "complete").exists():
        wheels = files.fresh(venv.with_suffix(".dist"))
        subprocess.run([uv, "build", "-q", "--out-dir", wheels, CHECKOUT], check=True)
        files.remove(venv)
        subprocess.run(
            [uv, "venv", "-q", "--no-project", "--python", python.path, venv], check=True
        )
        pinned = ["--constraints", str(CHECKOUT / "ci/constraints.txt")]
        packages = [f"{next(wheels.glob('*.whl'))}[toolchain]", *_FOR_THE_SLOW_TESTS]
        subprocess.run(
            [uv, "pip", "install", "-q", "--python", venv, *pinned, *packages], check=True
        )
        files.remove(wheels)
        (venv / "complete").touch()
    return venv
