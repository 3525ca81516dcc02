"""A patch gives the same files however it was made, and whatever git's settings are."""

import os
import shutil
import subprocess
import sys

import pytest

from rocmbuild import files
from rocmbuild.errors import PatchError
from rocmbuild.process import Task
from rocmbuild.sources import patches, trees

OLD = {
    "setup.py": "s\n",
    "vllm/__init__.py": "a\nb\n",
    "vllm/old.py": "o\n",
    "vllm/ops/x.py": "x\n",
}
CHANGES = {
    "edit": {"vllm/__init__.py": "a\ncafé\n"},
    "add": {"vllm/ops/new.py": "n\n"},
    "add a name with a space": {"vllm/ops/new file.py": "n\n"},
    "delete": {"vllm/old.py": None},
    "all three": {"vllm/ops/x.py": "y\n", "vllm/more/new.py": "n\n", "vllm/old.py": None},
    "carriage returns": {"vllm/ops/x.py": "x\ny\rz\n", "vllm/ops/run.bat": "a\r\nb\r\n"},
}
GIT = (
    "git init -q .; cp -r old/. .; git add setup.py vllm; rm -r vllm; cp -r new/. .;"
    " git add --intent-to-add --ignore-removal vllm;"
)
WAYS = {
    "a and b": "mv old a; mv new b; diff -ruN a b",
    "two checkouts": "mv old vllm.orig; mv new vllm; diff -ruN vllm.orig vllm",
    "two checkouts, the new one renamed": "mv old vllm; diff -ruN vllm/ new/",
    "two packages": "mv old/vllm vllm.orig; mv new/vllm vllm; diff -ruN vllm.orig vllm",
    "two packages, the new one renamed": "mv old/vllm vllm; mv new/vllm mine; diff -ruN vllm mine",
    "whole paths": "diff -ruN $PWD/old $PWD/new",
    "dot slash": "diff -ruN ./old ./new",
    "git": f"{GIT} git diff --no-renames",
    "git, no prefix": f"{GIT} git diff --no-renames --no-prefix",
}


def fill(folder, texts):
    for name, text in texts.items():
        if text is not None:
            files.write(folder / name, text)
    return folder


def made(tmp_path, way, change):
    for name, texts in (("old", OLD), ("new", OLD | change)):
        fill(tmp_path / "author" / name, texts)
    diff = subprocess.run(["sh", "-c", way], cwd=tmp_path / "author", stdout=subprocess.PIPE)
    files.write(tmp_path / "my.patch", diff.stdout)
    return tmp_path / "my.patch"


def gives(tmp_path, patch, change):
    tree = fill(tmp_path / "tree", OLD)
    patches.apply(Task(), patches.read(patch), tree, files.fresh(tmp_path / "scratch"))
    return trees.hashes(tree) == trees.hashes(fill(tmp_path / "wanted", OLD | change))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("change", CHANGES)
def test_each_way_to_make_a_patch_gives_its_authors_files(tmp_path, way, change):
    assert gives(tmp_path, made(tmp_path, WAYS[way], CHANGES[change]), CHANGES[change])


def test_each_built_in_patch_names_its_files_from_a_and_b(tmp_path):
    (tmp_path / "vllm").mkdir()
    assert {tuple(patches._placing(one, tmp_path)) for one in patches.built_in("*")} == {("-p1",)}


def test_a_new_file_that_fits_in_two_places_is_not_guessed_at(tmp_path):
    patch = made(tmp_path, WAYS["two checkouts"], change := {"new.py": "n\n"})
    with pytest.raises(PatchError, match=r"either new\.py or vllm/new\.py"):
        gives(tmp_path, patch, change)


def test_a_patch_that_was_saved_on_windows_is_the_same_patch(tmp_path):
    patch = made(tmp_path, WAYS["git"], CHANGES["all three"])
    clean = patches.read(patch)
    patch.write_bytes(b"\xef\xbb\xbf" + patch.read_bytes().replace(b"\n", b"\r\n"))
    assert patches.read(patch) == clean
    patch.write_bytes(clean.text.replace("+y\n", "+y\r\n").encode())
    assert patches.read(patch) == clean


@pytest.mark.parametrize("home", ["HOME", "XDG_CONFIG_HOME"])
def test_the_users_git_attributes_change_no_patched_file(tmp_path, monkeypatch, home):
    patch = made(tmp_path, WAYS["git"], CHANGES["edit"])
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    monkeypatch.setenv(home, str(tmp_path))
    for folder in (".config/git", "git"):
        files.write(tmp_path / folder / "attributes", "* text eol=crlf\n")
    assert gives(tmp_path, patch, CHANGES["edit"])


@pytest.mark.long
def test_a_patch_and_a_files_name_are_the_same_in_a_latin_1_locale(user, tmp_path):
    # A definition that needs none of the locales package's files.
    rows = "".join(f"<U{code:04X}> /x{code:02x}\n" for code in range(256))
    heading = "<code_set_name> ISO-8859-1\n<escape_char> /\n"
    files.write(tmp_path / "map", f"{heading}CHARMAP\n{rows}END CHARMAP\n")
    files.write(tmp_path / "definition", "LC_CTYPE\nEND LC_CTYPE\n")
    define = [shutil.which("localedef"), "-c", "-f", "./map", "-i", "./definition", "./latin"]
    subprocess.run(define, cwd=tmp_path, capture_output=True)
    latin = {"LOCPATH": str(tmp_path), "LC_CTYPE": "latin"}
    ask = [sys.executable, "-c", "import sys; print(sys.getfilesystemencoding())"]
    assert subprocess.check_output(ask, env=latin, text=True) == "iso8859-1\n"

    files.write((folder := user.folder()) / "vllm/café.txt", "")
    patch = user.patch("my.patch", "vllm/__init__.py", "hello", "héllo")
    words = ("stage", "source", "--json", "--vllm", folder, "--patch", patch)
    user.run(*words, env=latin)
    (module,) = user.work.glob("out/source-*/vllm/vllm/__init__.py")
    assert "héllo".encode() in module.read_bytes()
    assert user.run(*words).ran == []

    (folder / os.fsdecode(b"caf\xe9.txt")).touch()
    assert "caf\\xe9.txt' is not UTF-8" in user.run(*words, expect=2).err
