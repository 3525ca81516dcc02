"""Markdown's tables and lists of code."""

from collections.abc import Iterable, Sequence


def table(head: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "\n".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines
    )


def code(*words: object) -> str:
    """Return the words as code, with commas between them. An empty word is left out."""
    return ", ".join(f"`{word}`" for word in words if word)
