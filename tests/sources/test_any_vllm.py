"""Releases with no row, main, pull requests, patches by address, --without and --rust."""

import hashlib
import shutil
import tarfile
import tomllib
import zipfile
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.wheels import write
from tests import world as worlds
from tests.builds.test_kept_source import name_no_vllm
from tests.server import Server

NEWER_TORCH = "ARG TORCH_VERSION=2.14.0+rocm10.1.0\nARG TORCHVISION_VERSION=0.29.2+rocm10.1.0\n"


@pytest.fixture
def publish(user):
    """Return a function that puts a vLLM release, which needs torch 2.14, on the user's index."""
    index = shutil.copytree(user.world / "public", user.home / "index")
    user.env["UV_DEFAULT_INDEX"] = (index / "simple").as_uri()

    def release(version, python=">=3.11", needs=""):
        source = user.folder(f"draft-{version}")
        files.write(source / "docker/Dockerfile.rocm_base", NEWER_TORCH)
        files.write(source / "PKG-INFO", f"Metadata-Version: 2.2\nName: vllm\nVersion: {version}\n")
        with (source / "requirements/rocm.txt").open("a") as file:
            file.write(f"{needs}\n")
        with (source / "pyproject.toml").open("a") as project:
            project.write(f'[project]\nname = "vllm"\nrequires-python = "{python}"\n')
            project.write('dynamic = ["version", "dependencies"]\n')
        with tarfile.open(index / f"vllm-{version}.tar.gz", "w:gz") as tar:
            tar.add(source, f"vllm-{version}")
        write.make(index, "vllm", version)
        worlds.write_pages(index)

    return release


@pytest.mark.long
def test_a_release_with_no_row_gets_its_own_torch_and_says_that_it_is_untested(user, publish):
    write.make(
        user.home / "index", "streamer", "1", requires=['absent; extra=="azure"'], extras=["azure"]
    )
    publish("9.0.0", needs="streamer[azure]")
    assert "hasn't been fetched yet" in user.run("plan", "--vllm", "9.0.0").err
    result = user.build("--vllm", "latest")
    assert result.json["untested"] and "vLLM 9.0.0 is untested" in result.err
    assert "Left out as optional" in result.err and "streamer[azure]" in result.err
    assert "0004-moe-table-name.patch doesn't fit, and is left out" in result.err
    assert user.python("import torch; print(torch.__version__)") == "2.14.0+rocm7.2"
    assert user.build("--vllm", "9.0.0", "--offline").ran == []
    assert user.run("plan", "--vllm", "latest", "--json").json["stack"]["torch"] == "2.14 release"
    mixed = user.run("plan", "--lock", user.out, "--vllm", "0.1.0", expect=2).err
    assert "has torch 2.14.0+rocm7.2, and vLLM 0.1.0 needs 2.11" in mixed
    publish("9.1.0")
    assert "vLLM 9.1.0," in user.run("stage", "source", "--vllm", "latest").err
    assert "vLLM 9.1.0," in user.run("stage", "source", "--vllm", "latest", "--offline").err
    assert "has no vLLM 9.2" in user.run("stage", "source", "--vllm", "9.2", expect=2).err
    name_no_vllm(user)
    assert user.build().id == result.id


def test_a_source_is_refused_with_a_python_or_a_rocm_that_it_cannot_have(user, publish):
    publish("9.0.0", python="<3.11")
    assert "needs Python <3.11" in user.run("stage", "resolve", "--vllm", "9.0.0", expect=2).err
    vendors = {"ROCMBUILD_TORCH_INDEX": None}
    said = user.run("plan", "--vllm", "9.0.0", "--rocm", "7.13", env=vendors, expect=2).err
    assert "ROCm 7.13 has no torch 2.14" in said and "--rocm 7.2 or 10.1 or 10.2" in said


def test_the_default_rocm_follows_the_release(user):
    del user.env["ROCMBUILD_TORCH_INDEX"]
    for version, rocm in {"0.22.0": "7.13", "0.28.0": "7.14", "latest": "10.1"}.items():
        planned = user.run("plan", "--json", "--vllm", version, "--rocm", "auto").json
        assert planned["stack"]["rocm"] == rocm


@pytest.mark.long
def test_main_tags_commits_and_pull_requests_come_from_vllms_repository(user):
    upstream = worlds.repository(
        user.home / "github/vllm-project/vllm.git", user.folder(), "v0.1.1rc1"
    )
    first = (upstream / ".git/refs/heads/main").read_text().strip()
    files.write(upstream / "docker/Dockerfile.rocm_base", NEWER_TORCH)
    worlds.git(upstream, "checkout", "-qb", "proposal")
    worlds.git(upstream, "add", ".")
    worlds.git(upstream, "commit", "-qm", "Move to a newer torch")
    worlds.git(upstream, "update-ref", "refs/pull/12/head", "proposal")
    worlds.git(upstream, "checkout", "-q", "main")
    worlds.git(upstream, "branch", "-qD", "proposal")
    page = "https://github.com/vllm-project/vllm/pull/12/files"
    by_ref = "https://github.com/vllm-project/vllm.git@refs/pull/12/head"
    for name in ("main", "v0.1.1rc1", first[:9], "pr/12", "#12", page, by_ref):
        said = user.run("stage", "resolve", "--vllm", name).err
        is_proposal = name in ("pr/12", "#12", page, by_ref)
        assert (f"(commit {first[:12]})" not in said) == is_proposal, name
        assert ("torch 2.14.0" in said) == is_proposal, name
    assert "names no commit" in user.run("stage", "source", "--vllm", "pr/13", expect=4).err
    assert "Did you mean latest?" in user.run("plan", "--vllm", "lastest", expect=2).err


def test_rocms_own_triton_kernels_is_taken_and_the_wheels_only_while_it_cannot_be(user, publish):
    cmake = user.folder("named") / "cmake/external_projects/triton_kernels.cmake"
    with cmake.open("a") as file:
        for owner in ("triton-lang", "ROCm"):
            file.write(f'set(TRITON_GIT "https://github.com/{owner}/triton.git")\n')
            file.write('set(TRITON_KERNELS_TAG "v1")\n')
    del user.env["TRITON_KERNELS_SRC_DIR"]
    index = user.home / "index"
    with tarfile.open(index / "vllm-9.0.0.tar.gz", "w:gz") as tar:
        tar.add(user.home / "named", "vllm-9.0.0")
    write.make(index, "vllm", "9.0.0", {"vllm/third_party/triton_kernels/__init__.py": b"cuda"})
    worlds.write_pages(index)

    def taken():
        said = user.run("stage", "source", "--vllm", "9.0.0").err
        (copy,) = user.work.glob("out/source-*/triton_kernels/__init__.py")
        return copy.read_text(), "this build has CUDA's copy" in said

    assert taken() == ("cuda", True)
    files.write(user.home / "rocms/python/triton_kernels/triton_kernels/__init__.py", "rocm")
    worlds.repository(user.home / "github/ROCm/triton.git", user.home / "rocms", "v1")
    assert taken() == ("rocm", False)


@pytest.mark.long
def test_a_patch_by_address_is_recorded_by_hash_and_stays_until_it_is_upgraded(user):
    diff = user.home / "served/owner/vllm/pull/7.diff"
    files.copy(user.answering(50)[1], diff)
    sha256 = hashlib.sha256(diff.read_bytes()).hexdigest()
    with Server(user.home / "served") as server:
        page = f"{server.url}/owner/vllm/pull/7"
        user.run("plan", "--patch", page)
        assert not server.requests
        user.build("--patch", page)
        recorded = tomllib.loads((user.out / "pylock.toml").read_text())["tool"]["rocmbuild"]
        assert (user.answer(), recorded["patches"]) == (50, {"7.diff": sha256})
        files.copy(user.answering(60)[1], diff)
        assert user.build(env={"ROCMBUILD_PATCH": page}).ran == []
        user.build("--patch", page, "--upgrade-source")
        assert user.answer() == 60
        said = user.run("stage", "source", "--patch", f"{page}.diff#sha256={sha256}", expect=4).err
        assert "has the hash" in said
        files.write(diff.with_name("index.html"), "<html>")
        said = user.run("stage", "source", "--patch", f"{page[:-1]}", expect=5).err
        assert "is not a patch" in said


@pytest.mark.long
def test_without_leaves_out_a_requirement_or_an_extra_and_the_lock_repeats_that(user, publish):
    index, folder = user.home / "index", user.folder()
    write.make(
        index, "streamer", "1", requires=['streamer-azure==1; extra == "azure"'], extras=["azure"]
    )
    write.make(index, "streamer-azure", "0.9")
    worlds.write_pages(index)
    with (folder / "requirements/rocm.txt").open("a") as file:
        file.write("streamer[azure]==1  # Optional\nsoundfile\n")
    built = user.build("--vllm", folder, "--without", "Streamer_Azure, soundfile")
    with zipfile.ZipFile(built.json["wheel"]) as wheel:
        about = wheel.read(next(n for n in wheel.namelist() if n.endswith("/METADATA"))).decode()
    assert "Requires-Dist: streamer==1" in about and "soundfile" not in about
    assert user.python("import importlib.util as u; print(u.find_spec('soundfile'))") == "None"
    assert user.build("--vllm", folder, "--lock", user.out).id == built.id
    assert "is for without" in user.build("--lock", user.out, "--without", "x", expect=2).err
    assert "--without sounfile: " in user.run("stage", "source", "--without", "sounfile").err
    write.make(index, "needy", "1", requires=["absent"])
    worlds.write_pages(index)
    indirect = user.build("--with", "needy", "--without", "absent").checks["environment"]
    assert indirect["status"] == "warn" and "needy requires absent" in indirect["detail"]
    assert "can't run without torch" in user.build("--without", "torch", expect=2).err


RUST_BUILD = """
if os.environ.get("VLLM_REQUIRE_RUST_FRONTEND"):
    subprocess.check_call([os.environ["CARGO"], "build", "--manifest-path", "rust/Cargo.toml"])
    built = Path(os.environ["CARGO_TARGET_DIR"], "debug/vllm-rs")
    Path("vllm/vllm-rs").write_bytes(built.read_bytes())
ext_modules = []
"""


@pytest.mark.skipif(not shutil.which("cargo"), reason="there is no cargo")
@pytest.mark.long
def test_rust_is_built_only_on_request_and_its_absence_is_said(user):
    folder = user.folder()
    files.write(folder / "PKG-INFO", "Version: 0.36.0\n")
    setup = folder / "setup.py"
    text = setup.read_text().replace("\next_modules = []\n", RUST_BUILD)
    setup.write_text(
        text.replace("    cmdclass", '    package_data={"vllm": ["vllm-rs"]},\n    cmdclass')
    )
    package = '[package]\nname = "vllm-rs"\nversion = "0.1.0"\n'
    files.write(folder / "rust/Cargo.toml", package + 'edition = "2021"\n')
    files.write(
        folder / "rust/Cargo.lock", "version = 3\n" + package.replace("[package]", "[[package]]")
    )
    flags = ("--vllm", folder, "--exclude-newer", "none")
    assert "--rust needs cargo and rustc" in user.build(*flags, "--rust", expect=3).err
    assert "GLM-5.3-Flash's images" in user.build(*flags).err
    for name in ("cargo", "rustc", "cc"):
        (user.home / "bin" / name).symlink_to(shutil.which(name))
    user.env["RUSTUP_HOME"] = str(Path.home() / ".rustup")
    for word in ("first-word", "second-word"):
        files.write(folder / "rust/src/main.rs", f'fn main() {{ println!("{word}"); }}\n')
        built = user.build(*flags, "--rust")
        (program,) = user.work.glob("current/lib/*/site-packages/vllm/vllm-rs")
        assert word.encode() in program.read_bytes() and built.json["without_rust"] == []
