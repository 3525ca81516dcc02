"""Read and apply patches: the built-in ones, and the files and URLs that --patch names."""

import functools
import hashlib
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import urldefrag

from msgspec import Struct

from rocmbuild import files, network
from rocmbuild.credentials import redact, without_credentials
from rocmbuild.errors import PatchError, UsageError
from rocmbuild.packages.download import Downloads, WrongHash
from rocmbuild.packages.pins import filename_of
from rocmbuild.process import Completed, Task
from rocmbuild.shipped import shipped
from rocmbuild.sources.git import NO_SETTINGS
from rocmbuild.stacks.catalogue import is_among

# A file in the dist-info folder of our vLLM wheels, with the name of each built-in fix on a line.
LIST_IN_WHEEL = "rocmbuild-patches.txt"
# `git diff --no-prefix` names a file twice in the same way, or repeats both names for a rename.
_NO_PREFIX = re.compile(
    r"(?m)^diff --git (?:(.+) \1|(.+) (.+)\n(?:.*\n){,3}?\w+ from \2\n\w+ to \3)$"
)
_NAMES = re.compile(r'(?m)^--- "?([^\t\n"]+).*\n\+\+\+ "?([^\t\n"]+).*\n@@ ')
# An editor may have given a patch CRLF line ends. Those of one whole hunk are the source's own.
_CRLF = re.compile(r"(?m)(?P<hunk>^@@ .*\n(?:[ +-].*\r\n)+(?=@@ |diff |--- |-- \n|\\|\Z))|\r\n")
_NO_FILE = ["", "dev", "null"]
_HOW = "Run sha256sum on a copy of the patch that you trust."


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
    text = files.read_text(path, "patch", newline="")
    is_converted = re.search(r"(?m)^(\+\+\+ |diff --git ).*\r$", text)
    text = _CRLF.sub(
        lambda found: found["hunk"] or "\n", text.replace("\r\n", "\n") if is_converted else text
    )
    if not re.search(r"^(\+\+\+ |diff --git )", text, re.MULTILINE):
        raise PatchError(f"{path} is not a patch.", "Make one with git diff or diff -u.")
    return Patch(path.name, text if text.endswith("\n") else text + "\n")


@functools.cache
def built_in(folder: str = "fixes") -> list[Patch]:
    """Return the built-in patches in one folder of patches/vllm, in the order of applying."""
    found = []
    for path in sorted((shipped("patches") / "vllm").glob(f"{folder}/*.patch")):
        text = read(path).text
        found.append(Patch(path.name, text, re.findall(r"(?m)^Versions: (.+)$", text)[-1]))
    return found


def apply(task: Task, patch: Patch, tree: Path, scratch: Path) -> None:
    """Apply all of `patch`, or none of it."""
    file = scratch / patch.name
    file.write_bytes(patch.text.encode())
    # Inside somebody's repository, git would skip these paths and report success.
    env = NO_SETTINGS | {"GIT_CEILING_DIRECTORIES": str(tree.parent)}
    placing = _placing(patch, tree)

    def git_apply(*options: str) -> Completed:
        argv = ["git", "apply", "--whitespace=nowarn", *placing, *options, str(file)]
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


def is_address(named: str) -> bool:
    return named.startswith(("http://", "https://"))


def read_named(named: Sequence[str], kept: Path) -> tuple[Patch, ...]:
    """Return the patches in order. A patch not yet fetched into `kept` has no text.

    Build records identify a patch by its name, so a duplicate name gets a number.
    """
    taken = {patch.name for patch in built_in("*")} if named else set()
    found = []
    for place, one in enumerate(named, 1):
        file = _copy_of(one, kept) if is_address(one) else Path(one)
        name = (filename_of(_of_diff(one)) or "download") if is_address(one) else file.name
        while name in taken:
            name = f"{place}-{name}"
        taken.add(name)
        is_missing = is_address(one) and not file.exists()
        found.append(Patch(name, "" if is_missing else read(file).text))
    return tuple(found)


def fetch_named(named: Sequence[str], kept: Path, downloads: Downloads, *, newest: bool) -> None:
    """Download each address that has no copy in `kept` yet, or with `newest` every one."""
    for address in filter(is_address, named):
        copy, shown = _copy_of(address, kept), redact(without_credentials(address))
        if copy.exists() and not newest:
            continue
        wanted = network.hash_in(address, _HOW)
        check = functools.partial(_check, shown, wanted)
        downloads.refresh(_of_diff(address), copy, files.MOST_TEXT, check, has_hash=bool(wanted))
        downloads.task.note(f"The patch {shown} has the hash {read(copy).sha256}.")


def _placing(patch: Patch, tree: Path) -> list[str]:
    """Return the options with which git finds the patch's files in `tree`."""
    if re.search(r"(?m)^diff --git ", patch.text):
        return ["-p0" if _NO_PREFIX.search(patch.text) else "-p1"]
    pairs = [(old.split("/"), new.split("/")) for old, new in _NAMES.findall(patch.text)]
    compared = [(o, n) for o, n in pairs if o != n and o[-1] == n[-1] and _NO_FILE not in (o, n)]
    if not compared:
        # `diff -u` of two files in the tree itself gives paths with no folder in front.
        tops = [names[0] for pair in pairs for names in pair if names != _NO_FILE]
        is_inside = tops and all((tree / top.removesuffix(".orig")).exists() for top in tops)
        return ["-p0" if is_inside else "-p1"]
    # Two folders were compared. With `diff -ruN vllm.orig vllm`, those may be two copies of the
    # tree, or of the tree's folder vllm. The right place is where most of the paths exist.
    common = min(sum(takewhile(bool, map(str.__eq__, o[::-1], n[::-1]))) for o, n in compared)
    roots = [names[:-common] for names in min(compared, key=lambda pair: len(pair[1]))]
    paths = [new[len(roots[1]) :] for _, new in pairs if new != _NO_FILE]
    ends = {Path(*root[n:]) for root in roots for n in range(len(root) + 1) if ".." not in root[n:]}
    missing = {
        end: sum(not tree.joinpath(end, *p[: n + 1]).exists() for p in paths for n in range(len(p)))
        for end in ends
        if (tree / end).is_dir()
    }
    best, *others = sorted(end for end in missing if missing[end] == min(missing.values()))
    if others:
        first, second = (end.joinpath(*paths[0]) for end in (best, others[0]))
        raise PatchError(
            f"The patch {patch.name} could mean either {first} or {second}.",
            "Make it with git diff, or with diff -ruN on two copies of the source named a and b.",
        )
    return [f"-p{len(roots[1])}", *[f"--directory={best}"] * (best != Path())]


def _check(shown: str, wanted: str, draft: Path) -> None:
    try:
        sha256 = read(draft).sha256
    except (PatchError, UsageError):
        raise PatchError(
            f"{shown} is not a patch.", "Give the address of the raw diff, not of a web page."
        ) from None
    if wanted and wanted not in (sha256, files.sha256(draft)):
        raise WrongHash(f"{shown} has the hash {sha256}.", "Check the patch and the hash.")


def _copy_of(address: str, kept: Path) -> Path:
    return kept / f"{files.digest(without_credentials(address))}.patch"


def _of_diff(address: str) -> str:
    """Return the address to download. GitHub serves a pull request or a commit as a diff too."""
    plain = urldefrag(address).url
    page = re.fullmatch(r"(.+/(?:pull/\d+|commit/[0-9a-f]{7,40}))(?:/(?:files|changes)?)?", plain)
    return f"{page[1]}.diff" if page else plain
