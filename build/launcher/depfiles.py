"""Read and write dependency files, which list in Make's syntax what a compile has read."""

import re
from collections.abc import Iterable
from pathlib import Path


def read(file: Path) -> list[str]:
    text = file.read_text().partition(": ")[2] if file.exists() else ""
    names = re.findall(r"(?:\\[ #]|[^\s\\])+", text)
    return [re.sub(r"\\([ #])", r"\1", name).replace("$$", "$") for name in names]


def write(file: Path, target: Path, names: Iterable[str]) -> None:
    escaped = (re.sub(r"[ #]", r"\\\g<0>", name).replace("$", "$$") for name in names)
    file.write_text(f"{target}: " + " \\\n ".join(dict.fromkeys(escaped)) + "\n")
