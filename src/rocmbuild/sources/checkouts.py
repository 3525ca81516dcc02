"""Ask git about the user's own checkout of vLLM."""

import shlex
from datetime import date
from pathlib import Path

from rocmbuild.errors import UsageError
from rocmbuild.process import Task
from rocmbuild.sources.git import LAST_CHANGE, NO_SETTINGS, date_in, version_in


def version(task: Task, folder: Path) -> str | None:
    if not (folder / ".git").exists():
        return None
    describe = ["git", "--git-dir", str(folder / ".git"), "describe", "--tags", "--long"]
    return version_in(
        task.run([*describe, "--match=v[0-9]*"], env=NO_SETTINGS, capture=True).stdout
    )


def requirements_date(task: Task, folder: Path) -> date | None:
    """Return the day on which a checkout's requirements last changed, unless that is unknown."""
    if not (folder / ".git").exists():
        return None
    git = [
        "git",
        "--no-optional-locks",
        "--git-dir",
        str(folder / ".git"),
        "--work-tree",
        str(folder),
    ]

    def ask(*words: str) -> str:
        return task.run([*git, *words, "--", "requirements"], cwd=folder, capture=True).stdout

    return (
        None
        if ask("status", "--porcelain", "--untracked-files=normal")
        else date_in(ask(*LAST_CHANGE))
    )


def require_trusted(task: Task, folder: Path) -> None:
    """Raise if git distrusts the checkout's owner, since setuptools-scm would fail the build."""
    ask = ["git", "-C", str(folder), "rev-parse"]
    if (folder / ".git").exists() and "safe.directory" in task.run(ask).tail:
        raise UsageError(
            f"{folder} is another user's, so git refuses to work in it.",
            "Leave out --editable. Or, if you trust the folder, run:"
            f" git config --global --add safe.directory {shlex.quote(str(folder))}",
        )
