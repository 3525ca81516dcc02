import os
import re
import shutil
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

import msgspec
import pytest

from rocmbuild import files
from rocmbuild.stacks.catalogue import Release
from rocmbuild.wheelhouse import edit
from rocmbuild.wheels import write
from tests.user import CHECKOUT
from tests.world import TINY

SCRIPT = CHECKOUT / "ci/update_pins.py"
RELEASES = "build/catalogue/releases.toml"
STALE = {
    "pyproject.toml": '[project]\nname = "p"\nversion = "1"\nrequires-python = ">=3.11"\n'
    'dependencies = ["alpha<3"]\n[dependency-groups]\ndev = ["beta"]\n',
    "ci/constraints.txt": "# Kept.\nalpha==1.0\ngone==1.0\n",
    "ci/linters.txt": "beta==0.1\n",
    RELEASES: '# Kept.\n[[release]]\nversion = "0.1"\nsdist-sha256 = ""\nwheel-sha256 = ""\n\n'
    '[[release]]\nversion = "0.2"\nsdist-sha256 = ""  # Kept too.\n',
    "build/catalogue/pins.toml": 'flash-attn = { version = "2.0", sdist-sha256 = "" }\n',
}


class Project:
    """A checkout with stale pins, and an index in a folder."""

    def __init__(self, folder: Path) -> None:
        self.root, self.index = folder / "checkout", files.fresh(folder / "index")
        for name, text in STALE.items():
            files.write(self.root / name, text)
        for release in ("alpha-1.0", "alpha-2.0", "alpha-3.0", "beta-1.0"):
            write.make(self.index, *release.split("-"))
        self.wheel = write.make(self.index, "vllm", "0.1", tag="cp38-abi3-manylinux_2_28_x86_64")
        write.make(self.index, "vllm", "0.1", tag="cp38-abi3-manylinux_2_28_aarch64")
        for release in ("vllm-0.1", "vllm-0.2", "flash_attn-2.0"):
            name, version = release.split("-")
            info = folder / "PKG-INFO"
            info.write_text(f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n")
            with tarfile.open(self.index / f"{release}.tar.gz", "w:gz") as sdist:
                sdist.add(info, f"{release}/PKG-INFO")

    def update(self, *flags: str, hashes: bool = True) -> subprocess.CompletedProcess:
        published = {f.name: files.sha256(f) for f in self.index.iterdir() if f.is_file()}
        for page, text in edit.index_pages(published).items():
            files.write(self.index / page, text if hashes else re.sub(r"#sha256=\w+", "", text))
        env = {
            "PATH": os.defpath,
            "UV_NO_CONFIG": "1",
            "UV_CACHE_DIR": str(self.root.with_name("uv")),
            "UV_DEFAULT_INDEX": (self.index / "simple").as_uri(),
        }
        command = [sys.executable, SCRIPT, "--root", self.root, *flags]
        return subprocess.run(command, env=env, capture_output=True, text=True)

    def texts(self) -> dict[str, str]:
        return {name: (self.root / name).read_text() for name in STALE}


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_versions_and_hashes_are_refreshed_and_shown(project):
    done = project.update()
    assert done.returncode == 0, done.stderr
    assert "-alpha==1.0\n-gone==1.0\n+alpha==2.0\n+beta==1.0\n" in done.stdout
    texts = project.texts()
    assert texts["ci/constraints.txt"] == "# Kept.\nalpha==2.0\nbeta==1.0\n"
    assert texts["ci/linters.txt"] == "beta==1.0\n"
    first, second = tomllib.loads(texts[RELEASES])["release"]
    assert first["wheel-sha256"] == files.sha256(project.wheel)
    assert first["sdist-sha256"] == files.sha256(project.index / "vllm-0.1.tar.gz")
    assert second["sdist-sha256"] == files.sha256(project.index / "vllm-0.2.tar.gz")
    assert texts[RELEASES].count("# Kept") == 2
    flash_attn = files.sha256(project.index / "flash_attn-2.0.tar.gz")
    assert flash_attn in texts["build/catalogue/pins.toml"]


def test_a_new_release_gets_a_row_from_its_source_and_the_rest_stays(project, tmp_path):
    source = shutil.copytree(TINY / "vllm", tmp_path / "vllm-0.40.0")
    files.write(source / "PKG-INFO", "Metadata-Version: 2.2\nName: vllm\nVersion: 0.40.0\n")
    files.write(source / "docker/Dockerfile.rocm_base", "ARG TORCH_VERSION=2.15.0+rocm10.2.0\n")
    with tarfile.open(sdist := project.index / "vllm-0.40.0.tar.gz", "w:gz") as tar:
        tar.add(source, source.name)
    assert project.update("--releases-only").returncode == 0
    *old, new = tomllib.loads(project.texts()[RELEASES])["release"]
    row = msgspec.convert(new, Release)
    assert (row.version, row.torch, row.hip_modules) == ("0.40.0", "2.15", ("_C", "_rocm_C"))
    assert (row.sdist_sha256, len(old)) == (files.sha256(sdist), 2)
    assert project.texts()["ci/linters.txt"] == STALE["ci/linters.txt"]
    assert project.update("--releases-only").stderr == "The pins are up to date.\n"


def test_a_dry_run_writes_nothing(project):
    assert "+alpha==2.0" in project.update("--dry-run").stdout
    assert project.texts() == STALE


def test_a_changed_hash_is_taken_only_when_asked_for(project):
    files.write(project.root / RELEASES, STALE[RELEASES].replace('""', f'"{"0" * 64}"', 1))
    before, refused = project.texts(), project.update()
    assert (refused.returncode, project.texts()) == (7, before)
    assert "another hash for the sdist of vllm==0.1" in refused.stderr
    assert project.update("--replace-hashes").returncode == 0
    again = project.update(hashes=False)  # The files themselves have to give the same.
    assert (again.stdout, again.stderr) == ("", "The pins are up to date.\n")


def test_a_release_that_the_index_lacks_leaves_every_file_as_it_was(project):
    (project.index / "vllm-0.2.tar.gz").unlink()
    done = project.update()
    assert (done.returncode, project.texts()) == (4, STALE)
    assert "couldn't resolve vllm==0.2" in done.stderr
