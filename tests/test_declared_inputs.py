"""A result depends on the source, the settings and the toolchain, and on nothing else."""

import json
import os
import random
import select
import shutil
import subprocess
import sys
import time
import tracemalloc
import zipfile
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.compile import trace
from rocmbuild.errors import UsageError
from rocmbuild.packages import integrity, pins
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python, Uv
from rocmbuild.process import Task
from rocmbuild.sources import git, requirements, trees
from rocmbuild.sources.git import Git, GitRef, PinnedRefs
from rocmbuild.verify.prober import Prober
from rocmbuild.wheels import write
from tests import world as worlds

GIT_SETTINGS = {
    "line ends": {".gitconfig": "[core]\nautocrlf = true\n"},
    "attributes": {".config/git/attributes": "*.py export-ignore\n*.h text eol=crlf\n"},
    "template": {
        ".gitconfig": "[init]\ntemplateDir = ~/template\n",
        "template/info/attributes": "*.py export-ignore\n",
    },
    "mode": {".gitconfig": "[tar]\numask = 0177\n"},
}


def git_of(tmp_path, work="work", *, offline=False):
    return Git(Task(), tmp_path / "cache", PinnedRefs(tmp_path / work), offline)


@pytest.mark.parametrize("kind", GIT_SETTINGS)
def test_a_commits_files_are_the_same_with_any_git_settings(tmp_path, monkeypatch, kind):
    for name in ("a.py", "b.h", "run"):
        files.write(tmp_path / "files" / name, "one\ntwo\n")
    (tmp_path / "files/run").chmod(0o755)
    url = worlds.repository(tmp_path / "upstream", tmp_path / "files").as_uri()
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name, text in GIT_SETTINGS[kind].items():
        files.write(tmp_path / "home" / name, text)
    with (tmp_path / "home/.gitconfig").open("a") as config:  # A mirror still counts.
        config.write(f'[url "{url}"]\ninsteadOf = file:///mirrored\n')
    git = git_of(tmp_path)
    git.export(
        "file:///mirrored", git.commit(GitRef("file:///mirrored", "main")).hash, tmp_path / "t"
    )
    assert trees.hashes(tmp_path / "t") == trees.hashes(tmp_path / "files")


def test_a_checkouts_date_is_the_same_if_git_hides_new_files(tmp_path):
    files.write(tmp_path / "files/requirements/rocm.txt", "")
    checkout = worlds.repository(tmp_path / "checkout", tmp_path / "files")
    worlds.git(checkout, "config", "status.showUntrackedFiles", "no")
    assert git.requirements_date(Task(), checkout)
    files.write(checkout / "requirements/more.txt", "")
    assert git.requirements_date(Task(), checkout) is None


def test_a_folder_at_a_branch_is_pinned_by_the_work_folder_and_not_by_the_cache(tmp_path):
    files.write(tmp_path / "files/kernels/version", "1")
    upstream = worlds.repository(tmp_path / "upstream", tmp_path / "files")

    def version(work, *, newest=False, offline=False):
        git = git_of(tmp_path, work, offline=offline)
        git.export_folder(GitRef(upstream.as_uri(), "main"), "kernels", tmp_path / "t", newest)
        return (tmp_path / "t/version").read_text()

    def publish(text):
        files.write(upstream / "kernels/version", text)
        worlds.git(upstream, "commit", "-qam", text)

    assert version("first") == "1"
    publish("2")
    assert (version("second"), version("first"), version("first", offline=True)) == ("2", "1", "1")
    publish("3")
    assert (version("second", newest=True), version("first")) == ("3", "1")
    files.remove(tmp_path / "cache")
    assert version("first") == "1"


@pytest.mark.parametrize("name", ["my file.txt", "a,b(1).txt", "it's #1.txt"])
@pytest.mark.parametrize("form", ["{whole}", "{name}", "other;{whole}", "NAME={whole}"])
def test_a_file_that_cmake_reads_is_an_input_whatever_its_name(tmp_path, name, form):
    files.write(file := tmp_path / "source" / name, "")
    word, script = form.format(whole=file, name=name), str(tmp_path / "source/CMakeLists.txt")
    line = {"cmd": "file", "args": ["READ", word, "text", ""], "file": script}
    files.write(tmp_path / "trace", json.dumps(line) + "\n")
    reads = trace.Reads(tmp_path / "source", tmp_path / "tree")
    reads.add_trace(tmp_path / "trace")
    assert reads.by_backend == {name, "CMakeLists.txt"}


def test_a_linked_file_is_an_input_whatever_its_name(tmp_path):
    subprocess.run(["as", "-o", tmp_path / "my code.o", "/dev/null"], check=True)
    link = ["ld", "-shared", "--dependency-file=listing", tmp_path / "my code.o"]
    subprocess.run(link, cwd=tmp_path, check=True)
    assert trace.linked_files(tmp_path / "listing") == [f"{tmp_path}/my code.o"]
    files.write(
        tmp_path / "listing", "a.so: \\\n my\\ $$code.o\n\nmy\\ $$code.o:\n"
    )  # As lld does.
    assert trace.linked_files(tmp_path / "listing") == ["my $code.o"]


def test_a_large_file_in_a_source_is_hashed_in_little_memory(tmp_path):
    with (tmp_path / "weights").open("wb") as sparse:
        sparse.truncate(64 << 20)
    tracemalloc.start()
    found, (_, peak) = trees.hashes(tmp_path), tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1 << 20 and found == {"weights": files.sha256(tmp_path / "weights")[:32]}


def test_output_with_no_line_end_is_not_held_whole():
    lines = []
    Task().run(
        [sys.executable, "-c", "print('. ' * (3 << 20))"],
        on_line=lambda one: lines.append(len(one)),
    )
    assert sum(lines) == 6 << 20 and max(lines) < 5 << 20


def test_a_probes_child_imports_nothing_from_the_current_folder(tmp_path, monkeypatch):
    start = "subprocess.run([sys.executable, '-m', 'in_checkout']).returncode"
    files.write(tmp_path / "probes/child.py", f"import subprocess, sys\nprobe = lambda: {start}\n")
    files.write(tmp_path / "in_checkout.py", "")
    monkeypatch.chdir(tmp_path)
    prober = Prober(Task(), Path(sys.prefix), {"PYTHONPATH": str(tmp_path / "probes")})
    assert prober.ask("child", int) == 1


def test_requirements_that_include_themselves_are_named(tmp_path):
    files.write(tmp_path / "a.txt", "-r b.txt\n")
    files.write(tmp_path / "b.txt", "-r a.txt\n")
    with pytest.raises(UsageError, match=r"a\.txt includes itself"):
        list(requirements.lines(tmp_path / "a.txt"))


@pytest.mark.long
def test_the_wheel_is_the_same_with_the_users_settings_for_other_tools(user):
    def wheel():
        (file,) = user.work.glob("out/vllm-*/*.whl")
        with zipfile.ZipFile(file) as archive:
            return file.name, {one.filename: one.CRC for one in archive.infolist()}

    user.precompile()
    clean = wheel()
    files.write(user.home / ".pydistutils.cfg", "[egg_info]\ntag_build = .mine\n")
    files.write(user.home / "cache/ccache/ccache.conf", "compiler = /bin/false\n")
    user.add_program("ccache")
    assert "doesn't work" not in user.run("stage", "vllm", "--force", env={"TZ": "XYZ-13"}).err
    assert wheel() == clean


@pytest.fixture
def uv(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("UV_", "XDG_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "etc"))
    return Uv(Task(), files.fresh(tmp_path / "work/scratch"), True, envs=tmp_path / "envs")


PYTHON = Python(Path(sys.executable), "{}.{}".format(*sys.version_info))


@pytest.mark.parametrize("file", ["home/.config/uv/uv.toml", "etc/uv/uv.toml", "work/uv.toml"])
@pytest.mark.parametrize(
    "setting",
    ['resolution = "lowest"', 'override-dependencies = ["a==1"]', "pip.no-emit-package = ['a']"],
)
def test_uvs_settings_give_the_index_and_choose_no_version(tmp_path, uv, file, setting):
    index = (tmp_path / file).parent / "mirror"
    for version in ("1", "2"):
        write.make(index, "a", version)
    worlds.write_pages(index)
    default = '[[index]]\nname = "mine"\nurl = "{}"\ndefault = true\n'
    files.write(tmp_path / "etc/uv/uv.toml", default.format("./overridden"))
    files.write(tmp_path / file, f"{setting}\n{default.format('./mirror/simple')}")
    found = pins.from_pylock(uv.resolve(PYTHON, ["a"]), PYTHON.version)
    assert [pin.version for pin in found] == ["2"]


@pytest.mark.parametrize("mode", ["hardlink", "copy"])
def test_random_damage_is_found_and_reaches_no_new_environment(tmp_path, uv, monkeypatch, mode):
    modules = {f"{name}/{part}.py": b"right" for name in "ab" for part in "xy"}
    wheels = [
        write.make(tmp_path, name, "1", {k: v for k, v in modules.items() if k[0] == name})
        for name in "ab"
    ]
    damages = [
        lambda file: file.write_text("wrong"),
        lambda file: file.write_text("much longer"),
        lambda file: (file.write_text("older"), os.utime(file, (1, 1))),
        lambda file: files.write(file, "other"),
        Path.unlink,
    ]
    chance = random.Random(mode)
    for number, damage in enumerate([*chance.sample(damages, len(damages)), Path.touch]):
        uv.make_venv(PYTHON, venv := tmp_path / f"envs/{number}")
        uv.sync(PYTHON, venv, [Pin.of_wheel(wheel) for wheel in wheels])
        monkeypatch.setenv("UV_LINK_MODE", mode)  # The first environment always has links.
        site, name = next(venv.glob("lib/*/site-packages")), chance.choice(list(modules))
        assert {name: (site / name).read_bytes() for name in modules} == modules
        with monkeypatch.context() as patched:
            patched.delattr(files, "sha256")  # No file of an untouched environment is read.
            assert integrity.damage_of(venv).names == []
        os.utime(site / name, (2, 2))  # On a coarse clock, the edit could get the install's time.
        damage(site / name)
        assert integrity.damage_of(venv).names == ([] if damage is Path.touch else [name[0]])


@pytest.mark.parametrize("damage", [lambda file: files.write(file, "edited"), Path.unlink])
def test_a_check_ahead_spares_the_work_and_hides_no_damage(tmp_path, monkeypatch, damage):
    venv, names = tmp_path / "venv", "abcde"
    site = venv / "lib/python3/site-packages"
    for name in names:
        wheel = write.make(tmp_path, name, "1", {f"{name}.py": b"right"})
        shutil.unpack_archive(wheel, site, "zip")
    integrity.trust(venv, names)
    with integrity.check_ahead(venv), monkeypatch.context() as patched:
        patched.delattr(integrity, "_fingerprinted")
        assert integrity.damage_of(venv, {("a", "1"), ("gone", "1")}).names == ["gone"]
    for name in names:
        with integrity.check_ahead(venv):
            assert name not in integrity.damage_of(venv).names
            damage(site / f"{name}.py")
            assert name in integrity.damage_of(venv).names, "the findings count only once"
        with integrity.check_ahead(venv):
            assert integrity.damage_of(venv).names == [*names[: names.index(name) + 1]]


def test_the_findings_of_a_check_ahead_expire(tmp_path, monkeypatch):
    site = tmp_path / "lib/python3/site-packages"
    shutil.unpack_archive(write.make(tmp_path, "a", "1", {"a.py": b"right"}), site, "zip")
    integrity.trust(tmp_path, ["a"])
    with integrity.check_ahead(tmp_path):
        started, findings = integrity._ahead[str(tmp_path.resolve())]
        select.select([findings], [], [])  # A child has found the package whole.
        (site / "a.py").unlink()
        monkeypatch.setattr(time, "monotonic", lambda: started + 60)
        assert integrity.damage_of(tmp_path).names == ["a"]


@pytest.mark.long
def test_an_edit_in_the_current_build_reaches_no_later_one(user):
    def module(name, work=user.work, venv="current"):
        return next(work.glob(f"{venv}/lib/*/site-packages/{name}/__init__.py"))

    user.from_nothing = True  # From a copied cache, uv would unpack each wheel again.
    user.build()
    right = {name: module(name).read_text() for name in ("vllm", "torch")}
    module("vllm").write_text("raise SystemExit")
    assert "differ from their wheels: vllm" in user.build().err
    assert module("vllm").read_text() == right["vllm"] and user.build().ran == []

    module("torch").write_text(f"{right['torch']}EDITED = 1\n")
    assert module("torch", venv="envs/build-*").read_text() != right["torch"]
    user.run("stage", "torch", "--work-dir", other := user.home / "other")
    assert module("torch", other, "envs/build-*").read_text() == right["torch"]
    user.build(*user.answering(50))
    assert {module("torch", venv=v).read_text() for v in ("current", "envs/build-*")} == {
        right["torch"]
    }


def test_damage_is_found_where_no_process_can_be_started(tmp_path, monkeypatch):
    site = tmp_path / "lib/python3/site-packages"
    shutil.unpack_archive(write.make(tmp_path, "a", "1", {"a.py": b"right"}), site, "zip")
    (site / "a.py").unlink()
    monkeypatch.setattr("os.fork", lambda: os.close(-1))
    with integrity.check_ahead(tmp_path):
        assert integrity.damage_of(tmp_path).names == ["a"]
