"""Read and apply patches: the user's, and built-in ones with their reasons and versions."""

import functools
import hashlib
import re
from pathlib import Path

from msgspec import Struct

from rocmbuild import files
from rocmbuild.errors import PatchError
from rocmbuild.process import Completed, Task
from rocmbuild.shipped import shipped
from rocmbuild.stacks.releases import is_among

# A file in the dist-info folder of our vLLM wheels, with the name of each built-in fix on a line.
LIST_IN_WHEEL = "rocmbuild-patches.txt"


class Patch(Struct, frozen=True):
    name: str
    text: str
    versions: str | None = None
    """The vLLM versions that the patch applies to. Set for a built-in patch only."""

    @property
    def sha256(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()

    def fits(self, version: str) -> bool:
        return self.versions is None or is_among(version, self.versions)


def read(path: Path) -> Patch:
    text = files.read_text(path, "patch")
    if not re.search(r"^(\+\+\+ |diff --git )", text, re.MULTILINE):
        raise PatchError(f"{path} is not a patch.", "Make one with git diff or diff -u.")
    return Patch(path.name, text if text.endswith("\n") else text + "\n")


def built_in(folder: str = "fixes") -> list[Patch]:
    """Return the built-in patches in one folder of patches/vllm, in the order of applying."""
    return list(_built_in(folder))


@functools.cache
def _built_in(folder: str) -> list[Patch]:
    found = []
    for path in sorted((shipped("patches") / "vllm").glob(f"{folder}/*.patch")):
        text = read(path).text
        header = dict(re.findall(r"^(Reason|Versions): (.+)$", text, re.MULTILINE))
        found.append(Patch(path.name, text, header["Versions"]))
    return found


def apply(task: Task, patch: Patch, tree: Path, scratch: Path) -> None:
    """Apply all of `patch`, or none of it."""
    file = scratch / patch.name
    file.write_text(patch.text)
    # Inside somebody's repository, git would skip these paths and report success.
    env = {"GIT_CEILING_DIRECTORIES": str(tree.parent), "GIT_CONFIG_GLOBAL": "/dev/null"}
    # `git diff --no-prefix` and `diff -u` in the tree itself give paths with no a/ and b/.
    tops = re.findall(r"^(?:---|\+\+\+) ([^/\s]+)", patch.text, re.MULTILINE)
    strip = (
        "-p0"
        if tops and all((tree / top.removesuffix(".orig")).exists() for top in tops)
        else "-p1"
    )

    def git_apply(*options: str) -> Completed:
        argv = ["git", "apply", "--whitespace=nowarn", strip, *options, str(file)]
        return task.run(argv, cwd=tree, env=env)

    if (result := git_apply()).ok:
        return
    if git_apply("--reverse", "--check").ok:
        task.note(f"{patch.name} is already part of this source.")
        return
    raise PatchError(
        f"The patch {patch.name} doesn't fit this vLLM source.",
        "Make it again against this source; rocmbuild's own patches are applied first.",
        output=result.tail,
    )
