"""Refresh the tools' versions and the catalogue's vLLM releases from your own package index."""

import argparse
import difflib
import itertools
import json
import re
import sys
import tempfile
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
from packaging.requirements import Requirement
from packaging.version import Version

from rocmbuild import files
from rocmbuild.errors import CheckError, FetchError, RocmbuildError
from rocmbuild.packages.download import Downloads
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.uv import Uv
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import releases
from rocmbuild.stacks.catalogue import OLDEST, Release
from rocmbuild.ui.messages import say, show_error

# The catalogue's files are those for the machines that build, wherever this runs.
_BUILDER = ("--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_39")


@dataclass
class Refresher:
    root: Path
    uv: Uv
    replaced: list[str] = field(default_factory=list)
    """Return the releases whose pinned hash the index no longer has."""

    def everything(self, releases_only: bool) -> dict[str, str]:
        """Return the new text of each file."""
        return {
            name: refresh(files.read_text(self.root / name, "file of pins"))
            for name, refresh in {
                "ci/constraints.txt": self.constraints,
                "ci/linters.txt": self.linters,
                "build/catalogue/releases.toml": self.releases,
                "build/catalogue/pins.toml": self.flash_attn,
            }.items()
            if refresh == self.releases or not releases_only
        }

    def constraints(self, text: str) -> str:
        project = self.root / "pyproject.toml"
        return self._newest(text, project, "--all-extras", "--group", f"{project}:dev")

    def linters(self, text: str) -> str:
        lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
        return self._newest(text, self._listed(*(Requirement(line).name for line in lines)))

    def releases(self, text: str) -> str:
        """Check the hashes of the rows that are there, and add a row for each other release."""
        head, *blocks = re.split(r"(?m)^(?=\[\[release\]\])", text)
        rows = {}
        for block in blocks:
            row = tomllib.loads(block)["release"][0]
            rows[Version(row["version"])] = self._hashed(block, "vllm", row)
        fetcher = Fetcher(self.uv.task, Settings(cache_dir=self.uv.scratch), self.uv.scratch)
        while listing := releases.newest_release(
            fetcher, ",".join([f">={OLDEST}", *(f"!={version}" for version in rows)])
        ):
            say(f"Reading vLLM {listing.version}.")
            rows[Version(listing.version)] = _as_toml(releases.describe(fetcher, listing))
        return head + "\n".join(rows[version].rstrip() + "\n" for version in sorted(rows))

    def flash_attn(self, text: str) -> str:
        return self._hashed(text, "flash-attn", tomllib.loads(text)["flash-attn"])

    def _newest(self, old: str, *sources: str | Path) -> str:
        project = tomllib.loads((self.root / "pyproject.toml").read_text())["project"]
        oldest = project["requires-python"].removeprefix(">=")
        header = itertools.takewhile(lambda line: line.startswith("#"), old.splitlines(True))
        options = ("--universal", "--python-version", oldest, "--no-annotate")
        return "".join(header) + self._compile("the tools", *sources, *options)

    def _hashed(self, text: str, name: str, entry: dict[str, str]) -> str:
        """Return `text` with the index's hashes. A pinned hash stays while the index has it."""
        release, lock = f"{name}=={entry['version']}", self.uv.scratch / "pylock.toml"
        options = ("--no-deps", "--format", "pylock.toml", *_BUILDER)
        lock.write_text(self._compile(release, self._listed(release), *options))
        package = tomllib.loads(lock.read_text())["packages"][0]
        offered = {"sdist": [package.get("sdist")], "wheel": package.get("wheels", [])}
        for kind, found in offered.items():
            if (pinned := entry.get(f"{kind}-sha256")) is None:
                continue
            hashes = [self._sha256(file) for file in found if file]
            if not hashes:
                raise FetchError(f"Your index has no {kind} of {release}.", "Use a full mirror.")
            if pinned not in hashes:
                self.replaced += [f"the {kind} of {release}"] if pinned else []
                text = re.sub(rf"({kind}-sha256\s*=\s*)(['\"])\w*\2", rf'\1"{hashes[0]}"', text)
        return text

    def _sha256(self, file: dict[str, Any]) -> str:
        if given := file.get("hashes", {}).get("sha256"):
            return str(given)
        url = file.get("url") or (self.uv.scratch / file["path"]).resolve().as_uri()
        return files.sha256(Downloads(self.uv.task, self.uv.scratch).fetch(url))

    def _listed(self, *requirements: str) -> Path:
        file = self.uv.scratch / "requirements.in"
        file.write_text("\n".join(requirements))
        return file

    def _compile(self, what: str, *argv: str | Path) -> str:
        failed = FetchError(
            f"uv couldn't resolve {what}.",
            "Check the network and uv's index settings (UV_DEFAULT_INDEX, uv.toml).",
        )
        # Without --refresh, uv would answer from its cached copy of the index.
        common = ("pip", "compile", "--refresh", "--no-header", "--python", sys.executable)
        return self.uv.run(*common, *argv, capture=True, or_raise=failed).stdout + "\n"


def _as_toml(release: Release) -> str:
    fields = msgspec.to_builtins(release).items()
    return "[[release]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in fields)


def update(root: Path, *, dry_run: bool, replace_hashes: bool, releases_only: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        refresher = Refresher(root, Uv(Task(), Path(scratch)))
        texts = refresher.everything(releases_only)
    changed = {name: new for name, new in texts.items() if new != (root / name).read_text()}
    for name, new in changed.items():
        old = (root / name).read_text().splitlines(True)
        sys.stdout.writelines(difflib.unified_diff(old, new.splitlines(True), name, name, n=1))
    sys.stdout.flush()
    if refresher.replaced and not replace_hashes:
        raise CheckError(
            f"Your index has another hash for {', '.join(refresher.replaced)}. Nothing is written.",
            "A published file never changes. Find out why, and only then pass --replace-hashes.",
        )
    if not changed:
        say("The pins are up to date.")
    elif dry_run:
        say(f"Would change {', '.join(changed)}.")
    else:
        for name, new in changed.items():
            files.write(root / name, new)
        say(f"Changed {', '.join(changed)}. Run .ci/run before you commit.")


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/update-pins", description=__doc__)
    parser.add_argument("--dry-run", action="store_true", help="show the changes, and write none")
    parser.add_argument(
        "--replace-hashes", action="store_true", help="accept a new hash for a pinned release"
    )
    parser.add_argument("--releases-only", action="store_true", help="refresh only vLLM's rows")
    parser.add_argument(
        "--root", type=Path, default=Path(__file__).parent.parent, help="default: this checkout"
    )
    options = parser.parse_args()
    try:
        root = options.root.resolve()
        update(
            root,
            dry_run=options.dry_run,
            replace_hashes=options.replace_hashes,
            releases_only=options.releases_only,
        )
    except RocmbuildError as error:
        error.excerpt = error.output
        show_error(error)
        return error.exit_code
    return 0


if __name__ == "__main__":
    sys.exit(main())
