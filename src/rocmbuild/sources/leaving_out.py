"""--without: take requirements out of a vLLM source, so that its wheel doesn't ask for them."""

import re
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from rocmbuild import files
from rocmbuild.sources import requirements


def narrowed(requirement: Requirement, without: Collection[str]) -> Requirement | None:
    """Return `requirement` without the packages `without`, or None if it is one of them.

    An extra counts as the package that bears its name: `streamer[azure]` is `streamer-azure`.
    """
    if canonicalize_name(requirement.name) in without:
        return None
    kept = Requirement(str(requirement))
    kept.extras = {e for e in kept.extras if canonicalize_name(f"{kept.name}-{e}") not in without}
    return kept


def edit(tree: Path, without: Collection[str]) -> None:
    """Rewrite the lines of ROCm's requirements files that name one of those packages."""
    for file, line, requirement in list(requirements.lines(tree / requirements.REQUIREMENTS)):
        if (kept := narrowed(requirement, without)) != requirement:
            text = files.read_text(file, "requirements file")
            new = "" if kept is None else f"{kept}\n"
            files.write(file, re.sub(rf"(?m)^{re.escape(line)}$\n?", lambda _: new, text))  # noqa: B023


def unknown(requirements: Collection[str], without: Collection[str]) -> list[str]:
    """Return the names in `without` that change none of `requirements`."""
    parsed = list(map(Requirement, requirements))
    return [name for name in without if all(narrowed(one, [name]) == one for one in parsed)]
