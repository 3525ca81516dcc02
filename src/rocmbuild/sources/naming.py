"""Turn the value of --vllm into a source."""

import re
from pathlib import Path

from packaging.version import InvalidVersion, Version

from rocmbuild.errors import UsageError, suggest
from rocmbuild.settings import FILE_NAME, Settings
from rocmbuild.sources.git import GitRef
from rocmbuild.sources.origins import Folder, Origin, Repository
from rocmbuild.sources.releases import ListedRelease, UnlistedRelease
from rocmbuild.stacks.catalogue import OLDEST, Catalogue, Facts

UPSTREAM = "https://github.com/vllm-project/vllm.git"
_PULL_REQUEST = re.compile(r"(?:(https?://[^/]+/[^\s@#]+?)/pull/|pr/)(\d+)(?:[/#?]\S*)?")
_PAGE = re.compile(
    r"(https://github\.com/[^/]+/[^/@#]+)/(?:commit|tree|releases/tag|pull/\d+/commits)/([^\s#?]+?)/?"
)


def origin(settings: Settings, catalogue: Catalogue) -> Origin:
    named = settings.vllm
    if named.startswith("/"):
        folder = Path(named)
        if not is_source(folder):
            raise UsageError(
                f"{folder} is not vLLM's source: it has no setup.py and requirements/rocm.txt.",
                "Point --vllm at the top of a checkout.",
            )
        ours = (settings.work_dir, settings.cache_dir, settings.out, folder / FILE_NAME)
        return Folder(folder.resolve(), ours, settings.editable)
    if settings.editable:
        raise UsageError("--editable needs a folder.", "Clone vLLM, and pass --vllm FOLDER.")
    if ref := git_ref(named):
        return Repository(ref)
    if named == "latest":
        return UnlistedRelease(None, catalogue)
    try:
        version = Version(named)
    except InvalidVersion:
        raise UsageError(
            f"--vllm {named} is not a release, a commit, a pull request, a git URL or a folder.",
            f"{suggest(named, ('latest', 'main', 'pr/NUMBER', *catalogue.releases))} Write another"
            f" branch as {UPSTREAM}@BRANCH.",
        ) from None
    if named.isdigit():
        raise UsageError(
            f"--vllm {named} is not a release.", f"For a pull request, write pr/{named}."
        )
    if row := catalogue.matching(named):
        return ListedRelease(row)
    if version.is_prerelease or version.is_devrelease:  # vLLM tags these, and doesn't publish them.
        return Repository(GitRef(UPSTREAM, f"v{named}"))
    if version < Version(OLDEST):
        raise UsageError(
            f"vLLM {named} is older than {OLDEST}, the first release that rocmbuild supports.",
            f"Use {OLDEST} or later, or try its tag: --vllm {UPSTREAM}@v{version}",
        )
    return UnlistedRelease(version.public, catalogue)


def is_source(folder: Path) -> bool:
    return (folder / "setup.py").is_file() and (folder / "requirements/rocm.txt").is_file()


def guess(source: Origin, catalogue: Catalogue) -> Facts:
    """Return the needs of `source`, or those of the likeliest release if it hasn't been fetched."""
    tag = source.ref.ref.removeprefix("v") if isinstance(source, Repository) else ""
    return source.facts or catalogue.releases.get(tag, catalogue.newest)


def git_ref(named: str) -> GitRef | None:
    """Return the git ref that `named` stands for, if it is no release's number or folder."""
    if page := _PAGE.fullmatch(named):
        return GitRef.parse(f"{page[1]}.git@{page[2]}")
    if pull := _PULL_REQUEST.fullmatch(named):
        return GitRef(f"{pull[1]}.git" if pull[1] else UPSTREAM, f"refs/pull/{pull[2]}/head")
    if named == "main" or re.fullmatch(r"[0-9a-fA-F]{7,40}", named):
        return GitRef(UPSTREAM, named.lower())
    return GitRef.parse(named) if GitRef.is_one(named) else None
