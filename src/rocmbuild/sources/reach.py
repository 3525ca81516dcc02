"""Every place in a vLLM source that could lead to some kernels.

Kernels are left out only while these places are, to the letter, the ones from which it was worked
out that they can't be reached. Any other edit there, or a new mention, and they are compiled.
"""

import ast
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rocmbuild import files

_CODE = re.compile(r"vllm/.*\.py|csrc/.*\.(py|c|cc|cpp|cu|cuh|h|hip|hpp)")


def places(
    tree: Path, word: str, names: str, among: Collection[str] | None = None
) -> dict[str, str]:
    """A digest of each function, statement or C++ file's lines where the pattern `names` is used.

    `word` is text that every such file holds, by which the others are passed over quickly.
    `among` names the files to look at, if not all.
    """
    found: dict[str, list[str]] = {}
    pattern = re.compile(names)
    for name in filter(_CODE.fullmatch, files.below(tree) if among is None else among):
        file = tree / name
        if not file.is_file() or word not in (text := file.read_text(errors="replace")):
            continue
        if file.suffix == ".py":
            for place, source in _python(text, pattern):
                found.setdefault(f"{name}:{place}", []).append(source)
        elif lines := [line for line in text.splitlines() if pattern.search(line)]:
            found[name] = lines
    return {place: files.digest(found[place]) for place in sorted(found)}


def _python(text: str, pattern: re.Pattern[str]) -> Iterator[tuple[str, str]]:
    def walk(nodes: list[ast.stmt], prefix: str) -> Iterator[tuple[str, str]]:
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                yield from walk(node.body, f"{prefix}{node.name}.")
                continue
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            source = "\n".join(lines[first - 1 : node.end_lineno])
            # Unparsed, it has no comments, and a name that was split over lines is whole.
            if pattern.search(ast.unparse(node)):
                yield prefix + getattr(node, "name", "statements"), source

    lines = text.split("\n")
    try:
        yield from walk(ast.parse(text).body, "")
    except SyntaxError:
        yield "unreadable", text
