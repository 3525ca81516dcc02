"""Wrong numbers that an earlier rocmbuild only warned of count as a failure today."""

import pytest

from rehearsal import released
from rocmbuild import files
from tests.builds.test_released_formats import ON_A_LARGE_DISK


@pytest.mark.long
@pytest.mark.parametrize("commit", ["985f356", "759aee6"])
def test_a_build_that_was_let_through_is_failed_and_replaced(user, commit, tmp_path):
    module = user.folder() / "vllm/__init__.py"
    sound, source = module.read_text(), ("--vllm", module.parents[1])
    files.write(module, sound.replace("// 16", "// 15"))
    python, flag, start, folder = released.command(tmp_path, commit)
    todays, user.program = user.program, (python, flag, ON_A_LARGE_DISK + start, folder)
    assert user.build(*source).checks["model"]["status"] == "warn"
    user.program = todays

    (old,) = user.builds().values()
    (listed,) = user.run("wheelhouse", "--json").json["builds"]
    assert (old["current"], old["verdict"], listed["verdict"]) == (True, "failed", "failed")
    assert "failed these checks" in user.run("install", user.out, "--venv", "env", expect=7).err
    assert user.run("verify", "--check", "wheel", "--json").json["verdict"] == "failed"
    user.run("wheelhouse", "--unmark")
    assert not (user.out / "pylock.toml").exists()

    files.write(module, sound)
    new = user.build(*source)
    assert new.json["replaced"] == old["id"] and (user.out / "pylock.toml").exists()
    user.run("use", "previous", expect=7)
