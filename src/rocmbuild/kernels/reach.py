"""Every place in a vLLM source that could lead to some kernels.

Kernels are left out only while these places are, to the letter, the ones from which it was worked
out that they can't be reached. Any other edit there, or a new mention, and they are compiled.
"""

import ast
import functools
import io
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from rocmbuild import files

_CODE = re.compile(r"vllm/.*\.py|csrc/.*\.(py|c|cc|cpp|cu|cuh|h|hip|hpp)")

# Comments and literals, in which a brace or a semicolon means nothing.
_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)
_DIRECTIVE = re.compile(r"(?m)^[ \t]*#(?:.*\\\n)*.*")
# Each statement in these blocks stands alone. A library's block only registers ops.
_OPEN_BLOCK = re.compile(
    r"\s*(namespace\b[\w:\s]*|extern\s*|\w*TORCH_LIBRARY\w*\(.*\)\s*)\{", re.DOTALL
)


class Code:
    """The code of a tree, which is read and parsed only once for any number of searches.

    `among` names the files to look at, if not all.
    """

    def __init__(self, tree: Path, among: Collection[str] | None = None) -> None:
        self.tree, self._among = tree, among
        self._parsed = functools.cache(_python)

    @functools.cached_property
    def _texts(self) -> dict[str, str]:
        every = files.below(self.tree) if self._among is None else self._among
        paths = {name: self.tree / name for name in filter(_CODE.fullmatch, every)}
        return {name: _text_of(path) for name, path in paths.items() if path.is_file()}

    def places(self, word: str, names: str) -> dict[str, str]:
        """Return a digest of each function, statement or C++ file that uses the pattern `names`.

        Of a C++ file, the definitions that use it count whole, with the macros that they use.
        `word` is text that every such file contains, so that other files are skipped quickly. It
        may be several texts with | between them.
        """
        found: dict[str, list[str]] = {}
        pattern, words = re.compile(names), word.split("|")
        for name, text in self._texts.items():
            if not any(one in text for one in words):
                continue
            if name.endswith(".py"):
                for place, source, plain in self._parsed(text):
                    if plain is None or pattern.search(plain):
                        found.setdefault(f"{name}:{place}", []).append(source)
            elif pattern.search(text) and (parts := _cxx(text, pattern)):
                found[name] = parts
        return {place: files.digest(found[place]) for place in sorted(found)}


def _cxx(text: str, pattern: re.Pattern[str]) -> list[str]:
    code = _NOT_CODE.sub(lambda match: re.sub(r"[^\n\\]", " ", match[0]), text)
    directives = [text[match.start() : match.end()] for match in _DIRECTIVE.finditer(code)]
    code = _DIRECTIVE.sub(lambda match: " " * len(match[0]), code)
    parts = [*(text[start:end] for start, end in _definitions(code)), *directives]
    chosen = [part for part in parts if pattern.search(part)]
    macros = [(m[1], one) for one in directives if (m := re.match(r"\s*#\s*define\s+(\w+)", one))]
    for part in chosen:  # The list grows, so the macros of macros are followed too.
        words = set(re.findall(r"\w+", part))
        chosen += [macro for name, macro in macros if name in words and macro not in chosen]
    return chosen


def _definitions(code: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each top-level declaration or definition in `code`."""
    start = depth = 0
    for mark in re.finditer(r"[{};]", code):
        opens_block = not depth and _OPEN_BLOCK.fullmatch(code, start, mark.end())
        depth = max(0, depth + (0 if opens_block else (mark[0] == "{") - (mark[0] == "}")))
        if not depth:
            yield mark.end() - len(code[start : mark.end()].lstrip()), mark.end()
            start = mark.end()
    yield len(code) - len(code[start:].lstrip()), len(code)


def _python(text: str) -> list[tuple[str, str, str | None]]:
    """Return the name, the source and the plain form of each function or statement.

    The plain form has no comments, and a name that was split over lines is whole in it.
    """

    def walk(nodes: list[ast.stmt], prefix: str) -> Iterator[tuple[str, str, str | None]]:
        for node in nodes:
            if isinstance(node, ast.ClassDef):
                yield from walk(node.body, f"{prefix}{node.name}.")
                continue
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            source = "\n".join(lines[first - 1 : node.end_lineno])
            yield prefix + getattr(node, "name", "statements"), source, ast.unparse(node)

    lines = text.split("\n")
    try:
        return list(walk(ast.parse(text).body, ""))
    except SyntaxError:
        return [("unreadable", text, None)]


def _text_of(file: Path) -> str:
    content = io.BytesIO(files.read_bytes(file, "source", files.MOST_DATA))
    return io.TextIOWrapper(content, "utf-8", "replace").read()
