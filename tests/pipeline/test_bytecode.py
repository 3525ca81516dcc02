"""A new environment starts with the bytecode that earlier ones compiled for the same files."""

import shutil

import pytest

pytestmark = pytest.mark.long


def bytecode_of(venv, module):
    return list(venv.glob(f"lib/*/site-packages/__pycache__/{module}.*.pyc"))


def test_install_takes_bytecode_from_the_build_environment_unless_forced(user):
    user.run("stage", "install")
    (built_in,), (run_in,) = (user.work.glob(f"envs/{kind}-*") for kind in ("build", "run"))
    (ours,), (theirs,) = bytecode_of(run_in, "torchvision"), bytecode_of(built_in, "torchvision")
    assert ours.samefile(theirs)
    found = user.python("import torchvision; print(torchvision.__file__)", run_in)
    assert found.startswith(str(run_in)) and ours.samefile(theirs)

    user.run("stage", "install", "--force")
    assert bytecode_of(run_in, "torchvision") == []


def test_an_edited_modules_bytecode_is_left_even_if_its_size_and_time_are_the_same(user):
    user.from_nothing = True  # From a copied cache, uv would unpack each wheel again.
    user.build()
    before = (user.work / "current").resolve()
    (module,) = before.glob("lib/*/site-packages/transformers.py")
    edited = module.with_suffix(".new")
    edited.write_text("edited = 1 #".ljust(module.stat().st_size))
    shutil.copystat(module, edited)
    edited.replace(module)
    for file in bytecode_of(before, "transformers"):
        file.unlink()
    assert user.python("import transformers; print(transformers.edited)") == "1"

    user.build(*user.answering(43))
    assert (user.work / "current").resolve() != before
    assert user.python("import transformers; print(hasattr(transformers, 'edited'))") == "False"
