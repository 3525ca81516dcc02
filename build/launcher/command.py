"""Parse one compile command, as CMake writes it."""

import os
import re
from pathlib import Path
from typing import TypedDict

_SEARCH_FLAG = re.compile(r"(-I|-isystem|-iquote|-idirafter)(.*)")


class Settings(TypedDict):
    work: str
    names: dict[str, str]
    """The name that replaces each folder's path in the compiled code."""
    identity: str
    """A digest of the compilers, torch and this launcher."""
    ccache: str | None
    real: str
    """A script that starts the `real` step. An older ccache takes no prefix with arguments."""
    project: list[str]
    """The folders that hold the project's own files, and not the toolchain's."""
    precompile: bool
    only_edits: bool
    """Whether nothing but the contents of the project's files has changed since the last build."""


class Command:
    def __init__(self, words: list[str]) -> None:
        self.words = words

    def relative_to(self, settings: Settings) -> "Command":
        """Return the command with its work-folder paths relative to the current folder."""
        inside = re.compile(rf"(?<![\w./]){re.escape(settings['work'])}/.*")

        def relative(word: str) -> str:
            flag = "-I" if word.startswith("-I") else ""
            rest = word.removeprefix(flag)
            return flag + inside.sub(lambda match: os.path.relpath(match[0]), rest)

        return Command(
            [relative(word) if settings["work"] in word else word for word in self.words]
        )

    def values(self, flag: str) -> list[str]:
        return [self.words[n + 1] for n, word in enumerate(self.words[:-1]) if word == flag]

    @property
    def output(self) -> Path:
        return Path(self.values("-o")[-1])

    @property
    def source(self) -> Path:
        return Path(self.words[-1])

    @property
    def depfile(self) -> Path | None:
        return next(map(Path, self.values("-MF")), None)

    @property
    def archs(self) -> list[str]:
        flag = "--offload-arch="
        return sorted({word.removeprefix(flag) for word in self.words if word.startswith(flag)})

    @property
    def search_folders(self) -> list[str]:
        """Return the folders to search for headers. project.cmake lists the built-in ones."""
        given = (_SEARCH_FLAG.fullmatch(word) for word in self.words)
        folders = [
            *(match[2] or self.words[n + 1] for n, match in enumerate(given) if match),
            *Path("compiler-includes.txt").read_text().split(";"),
        ]
        return sorted({folder.rstrip("/") for folder in folders} - {""})

    @property
    def include_folders(self) -> list[Path]:
        return [Path(word[2:]) for word in self.words if word.startswith("-I")]
