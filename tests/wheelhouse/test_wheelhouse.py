"""A wheelhouse travels: to another path, another machine, and other installers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from uv import find_uv_bin

from rocmbuild import files
from rocmbuild.errors import HostError
from rocmbuild.wheelhouse import choice, edit
from rocmbuild.wheelhouse.manifest import Wheelhouse
from rocmbuild.wheels import write
from tests import world as worlds
from tests.builds.test_kept_source import name_no_vllm
from tests.user import resident

ANSWER = "import vllm._C; print(vllm._C.answer)"


@pytest.fixture(scope="module")
def bundled(tmp_path_factory, places):
    home = tmp_path_factory.mktemp("bundler") / "home"
    with resident(places, home) as maker:
        maker.build("--bundle")
    return home / maker.out.name


@pytest.fixture
def bundle(bundled, user):
    """A copy of a bundled wheelhouse, in the hands of someone with no compiler and empty caches."""
    (user.home / "bin/g++").unlink()
    user.env |= {"UV_CACHE_DIR": str(user.home / "uv"), "ROCMBUILD_ROCM": None}
    return Path(shutil.copytree(bundled, user.home / "moved here/ü"))


def test_it_describes_itself(builder):
    subprocess.run(["sha256sum", "--quiet", "--check", "SHA256SUMS"], cwd=builder.out, check=True)
    manifest = json.loads((builder.out / "manifest.json").read_text())
    assert (manifest["format"], manifest["toolchain"]["rocm"]) == (1, "7.2.4")
    assert manifest["checks"] == builder.first.json["checks"]
    sbom = json.loads((builder.out / "sbom.cdx.json").read_text())
    torch = next(component for component in sbom["components"] if component["name"] == "torch")
    wheel = builder.world / "rocm7.2/torch-2.11.0+rocm7.2-py3-none-any.whl"
    assert torch["hashes"] == [{"alg": "SHA-256", "content": files.sha256(wheel)}]


def test_a_bundle_installs_and_verifies_with_no_network(bundle, user):
    result = user.run("install", bundle, "--json", "--venv", "my env")
    assert user.server.requests == []
    assert result.checks["extensions"]["status"] == "ok"
    assert user.python(ANSWER, user.home / "my env") == "42"
    assert "isn't empty" in user.run("install", bundle, "--venv", "bin", expect=2).err


def test_without_a_bundle_the_rest_is_fetched_by_hash(builder, user):
    user.server.faults["torch-2.*whl"] = ["corrupt"]
    assert "has the hash" in user.run("install", builder.out, expect=4).err
    user.run("install", builder.out)
    assert user.python(ANSWER) == "42"


@pytest.mark.parametrize("pattern", ["vllm-*.whl", "deps/torch-*", "pylock.v*", "manifest.v*"])
def test_a_changed_file_is_refused_by_name(bundle, user, pattern):
    file = next(bundle.glob(pattern))
    file.write_bytes(file.read_bytes() + b"\n")
    assert f"{file} has changed" in user.run("install", bundle, expect=7).err
    assert not (user.work / "current").exists()


def test_a_lock_that_leads_outside_is_refused_even_with_matching_sums(bundle, user):
    lock = next(bundle.glob("pylock.v*"))
    old = files.sha256(lock)
    lock.write_text(lock.read_text().replace('path = "deps/', 'path = "../'))
    sums = bundle / "SHA256SUMS"
    sums.write_text(sums.read_text().replace(old, files.sha256(lock)))
    assert "outside the wheelhouse" in user.run("install", bundle, expect=7).err


@pytest.mark.parametrize(
    ("machine", "said"),
    [
        (choice.Machine(["gfx1150"], None), "is for the GPU gfx1151, not gfx1150"),
        (choice.Machine([], "3.9"), r"is for Python 3\.\d+, not 3\.9"),
        (choice.Machine([], None, "2.12"), r"needs glibc 2\.\d+, and this machine has 2\.12"),
    ],
)
def test_a_wrong_machine_is_refused_by_name(builder, machine, said):
    with pytest.raises(HostError, match=said):
        choice.build_for(Wheelhouse(builder.out), machine)


def test_a_wheel_with_a_library_removed_fails_verify(builder, user):
    wheel = Path(builder.first.json["wheel"])
    user.run("install", builder.out, "--venv", "env")
    site = write.unpack(wheel, user.home / "site")
    (site / "vllm/_rocm_C.abi3.so").unlink()
    broken = write.pack(user.home / wheel.name, write.members_of(site))
    assert "vllm/_rocm_C is missing" in user.run("inspect", broken, expect=7).out
    files.point(user.home / "env/rocmbuild-wheel", broken)
    assert (
        user.run("verify", "--venv", "env", "--json", expect=7).checks["wheel"]["status"] == "fail"
    )


@pytest.mark.parametrize("installer", ["pip", "uv", "uv lock"])
def test_plain_installers_can_use_it(bundle, user, installer):
    uv, venv, index = find_uv_bin(), user.home / "plain", (bundle / "simple").as_uri()
    subprocess.run(
        [uv, "venv", "-q", "--python", sys.executable, venv],
        env=user.env | {"ROCMBUILD_ROCM": ""},
        check=True,
    )
    command = {
        "pip": [
            sys.executable,
            "-m",
            "pip",
            "--python",
            venv,
            "--isolated",
            "install",
            "-i",
            index,
            "vllm",
        ],
        "uv": [uv, "pip", "install", "--python", venv, "--default-index", index, "vllm"],
        "uv lock": [uv, "pip", "sync", "--python", venv, bundle / "pylock.toml"],
    }[installer]
    subprocess.run(
        command, env={"HOME": str(user.home), "PIP_CONFIG_FILE": "/dev/null"}, check=True
    )
    user.run("verify", "--venv", venv)


@pytest.mark.long
def test_builds_share_a_folder_and_each_machine_gets_its_own(builder, user):
    shared = ("--out", "shared")
    builder.build(*shared)
    builder.build(*shared, "--arch", "gfx1150")
    for arch in ("gfx1151", "gfx1150"):
        result = user.run("install", builder.home / "shared", "--json", "--arch", arch)
        assert result.checks["wheel"]["detail"].endswith(arch)
    wrong = user.run("verify", "--json", "--arch", "gfx1151", expect=7)
    assert "is for gfx1150, not gfx1151" in wrong.checks["wheel"]["detail"]


def test_the_official_wheel_goes_through_the_same_checks(builder, user):
    index = user.home / "official"
    site = write.unpack(Path(builder.first.json["wheel"]), user.home / "site")
    write.repack(site, index, "vllm", "0.1.0+rocm722")
    worlds.add_torch(index, "2.11.0+rocm7.2")
    worlds.add_triton(index, "triton-rocm", "3.6.0")
    shutil.copy(next(builder.out.glob("amdsmi-*")), index)
    worlds.write_pages(index)
    official = ("install", "--official", "--json", "--torch-index", index / "simple")
    result = user.run(*official)
    assert [check["status"] for check in result.json["checks"]] == [*["ok"] * 5, "skip", "skip"]
    assert (
        user.python("import importlib.metadata as m; print(m.version('vllm'))") == "0.1.0+rocm722"
    )
    name_no_vllm(user)
    assert "is kept: 0.1.0" in user.run(*official).err
    (user.home / "prod").symlink_to((user.work / "current").resolve())
    (user.work / "current").unlink()
    assert user.run(*official, "--venv", "prod").id == result.id


def test_names_stay_text_in_the_index():
    page = edit.index_pages({'a-1"><script>-py3-none-any.whl': "0"})["simple/a/index.html"]
    assert "<script>" not in page and "%22%3E%3Cscript%3E" in page


@pytest.mark.long
def test_the_users_file_under_the_name_of_ours_stays_and_a_lost_checksum_list_is_made_again(
    builder,
):
    wheel, out = Path(builder.first.json["wheel"]), builder.home / "second"
    mine = [out / file.name for file in (wheel, *builder.out.glob("manifest.*.json"))]
    for file in mine:
        files.write(file, "mine")
    assert Path(builder.build("--out", out).json["wheel"]).read_bytes() == wheel.read_bytes()
    builder.run("wheelhouse", out, "--remove", builder.first.id)
    files.write(out / "pylock.toml", "mine")
    assert "pylock.toml is not rocmbuild's" in builder.build("--out", out, expect=2).err
    assert {file.read_text() for file in (*mine, out / "pylock.toml")} == {"mine"}
    (builder.out / "SHA256SUMS").unlink()
    assert builder.build().json["wheel"] == str(wheel)
    assert "work folder itself" in builder.build("--out", builder.work, expect=2).err
    added = write.make(builder.out, "mine", "1")
    with (builder.out / "SHA256SUMS").open("a") as sums:
        sums.write(f"{files.sha256(added)}  {added.name}\n")
    builder.run("wheelhouse", "--remove", builder.first.id)
    assert list(builder.out.glob("*.whl")) == [added]
