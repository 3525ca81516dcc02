"""Run a released rocmbuild, from git's history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

from rehearsal.places import CHECKOUT
from rocmbuild import files

COMMIT = "985f356"
_START = """import sys
sys.meta_path[:] = [one for one in sys.meta_path if "editable" not in type(one).__module__]
sys.path.insert(0, sys.argv.pop(1))
import rocmbuild.cli
assert rocmbuild.cli.__file__.startswith(sys.path[0])
rocmbuild.cli.main()
"""


def command(folder: Path, commit: str = COMMIT) -> tuple[str, ...]:
    """Unpack the release of that commit in `folder`, and return its command."""
    words = ["git", "-C", str(CHECKOUT), "archive", commit, "src", "build", "patches"]
    archive = subprocess.run(words, capture_output=True)
    if archive.returncode:
        raise LookupError(
            f"git can't read the commit {commit}: {archive.stderr.decode().strip()}\n"
            "A shallow clone needs `git fetch --unshallow`."
        )
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        for member in tar:
            if content := tar.extractfile(member):
                name = member.name.removeprefix("src/rocmbuild/")
                files.write(folder / "rocmbuild" / name, content.read())
    return sys.executable, "-c", _START, str(folder)
