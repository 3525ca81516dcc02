"""Make the troubleshooting page's list of failures from the signatures."""

import sys
from pathlib import Path

from rocmbuild import files
from rocmbuild.diagnose import signatures

MARK = "<!-- scripts/make-docs writes all that follows, from signatures.toml. -->\n"
_HANDLING = {"prevent": "Prevented", "detect": "Detected", "explain": "Explained"}


def updated(page: str) -> str:
    """Return `page` with the list of failures below `MARK` regenerated."""
    known = sorted(signatures.load(), key=lambda signature: signature.kind)
    table = "| Kind | In a build by rocmbuild |\n|---|---|\n" + "".join(
        f"| [{entry.kind}](#{entry.kind}) | **{_HANDLING[entry.handling]}.** {entry.guard}".rstrip()
        + " |\n"
        for entry in known
    )
    sections = (
        f"### {entry.kind}\n\n```text\n{entry.example}\n```\n\n"
        f"{entry.cause}\n\n**Fix.** {entry.fix}\n"
        for entry in known
    )
    return "\n".join([page.partition(MARK)[0] + MARK, table, *sections])


if __name__ == "__main__":
    target = Path(sys.argv[1])
    files.write(target, updated(files.read_text(target, "page")))
