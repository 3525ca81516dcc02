"""Stand-ins for the repositories on GitHub that a build fetches, made from vLLM's releases.

git is told to look for every address under https://github.com/ in a local folder.
"""

import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from rehearsal.places import CACHE, HOME, making
from rocmbuild import files
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import Python
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import requirements, trees
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.catalogue import Release

GITHUB = HOME / "github"
VARIABLES = {
    "GIT_CONFIG_COUNT": "1",
    "GIT_CONFIG_KEY_0": f"url.{GITHUB.as_uri()}/.insteadOf",
    "GIT_CONFIG_VALUE_0": "https://github.com/",
}
_KERNELS = "python/triton_kernels/triton_kernels"


def triton_kernels() -> Path:
    """Return the package's folder in a stand-in for ROCm/triton. It holds CUDA's copy."""
    repository, release = (
        GITHUB / "ROCm/triton.git",
        catalogue.load_catalogue(Settings()).releases[Settings().vllm],
    )
    if not repository.exists():
        with making(repository, "a stand-in for ROCm/triton") as draft:
            inside = "vllm/third_party/triton_kernels/"
            with zipfile.ZipFile(_published(release, "wheel")) as wheel:
                wheel.extractall(
                    draft, [name for name in wheel.namelist() if name.startswith(inside)]
                )
            (draft / _KERNELS).parent.mkdir(parents=True)
            (draft / inside).rename(draft / _KERNELS)
            shutil.rmtree(draft / "vllm")
            git(draft, "init", "-qb", "main")
            commit(draft, "Start")
    return repository / _KERNELS


def vllm() -> Path:
    """Return a stand-in for vLLM's repository: the newest release, a later main and pr/1."""
    repository, release = (
        GITHUB / "vllm-project/vllm.git",
        catalogue.load_catalogue(Settings()).newest,
    )
    if not repository.exists():
        with making(repository, "a stand-in for vLLM's repository") as draft:
            start(draft, release)
            for branch, name in (("main", "on_main"), ("pull", "in_pull_request")):
                git(draft, "checkout", "-qB", branch)
                files.write(draft / f"vllm/{name}.py", "")
                commit(draft, f"Add vllm.{name}")
            git(draft, "update-ref", "refs/pull/1/head", "pull")
            git(draft, "checkout", "-q", "main")
            git(draft, "branch", "-qD", "pull")
    return repository


def start(folder: Path, release: Release) -> None:
    """Make `folder` a repository whose one commit is `release`, under its tag."""
    trees.unpack(_published(release, "sdist"), folder)
    for made in ("PKG-INFO", "vllm.egg-info", "vllm/_version.py"):  # Only an sdist has these.
        files.remove(folder / made)
    # No stand-in can have the hash of ROCm's commit, so the source names the stand-in's.
    cmake, ours = folder / requirements.TRITON_KERNELS, git(triton_kernels(), "rev-parse", "HEAD")
    text = cmake.read_text().replace("triton-lang/triton.git", "ROCm/triton.git")
    cmake.write_text(re.sub(r'(TRITON_KERNELS_TAG ")[^"$]+', rf"\g<1>{ours}", text))
    git(folder, "init", "-qb", "main")
    commit(folder, f"vLLM {release.version}")
    git(folder, "tag", f"v{release.version}")


def commit(folder: Path, title: str) -> str:
    git(folder, "add", "--all", "--force")
    git(folder, "commit", "-qm", title)
    return git(folder, "rev-parse", "HEAD")


def git(folder: Path, *words: str) -> str:
    """Run git with a fixed author and date, from before every release's requirements."""
    facts_of_commit = {
        "NAME": "Rehearsal",
        "EMAIL": "rehearsal@localhost",
        "DATE": "2026-05-01T12:00Z",
    }
    env = {
        f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in facts_of_commit.items()
    }
    return subprocess.check_output(["git", "-C", folder, *words], env=env, text=True).strip()


def _published(release: Release, kind: str) -> Path:
    fetcher = Fetcher(Task(), Settings(cache_dir=CACHE), files.fresh(HOME / "scratch"))
    sha256 = release.sdist_sha256 if kind == "sdist" else release.wheel_sha256 or ""
    return fetcher.published(
        Python(Path(sys.executable), "3.11"), "vllm", release.version, sha256, kind
    )
