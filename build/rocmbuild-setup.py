"""Set this machine up from the wheelhouse that holds this file, with nothing but Python.

    python3 WHEELHOUSE/rocmbuild-setup.py [OPTIONS OF rocmbuild install]

It installs rocmbuild from the wheelhouse's own copy, links ~/.local/bin/rocmbuild to it if that
name is free, and runs `rocmbuild install WHEELHOUSE`. It needs neither pip nor a network.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

HOUSE = Path(__file__).resolve().parent
PYTHON = "{}.{}".format(*sys.version_info)


def fail(code, message, fix):
    print(f"error: {message}\nfix: {fix}", file=sys.stderr)
    sys.exit(code)


def checked_wheels():
    """Return the hash of each of rocmbuild's wheels for this Python, by its path."""
    lines = (HOUSE / "SHA256SUMS").read_text(encoding="utf-8-sig").splitlines()
    sums = {line[66:]: line[:64] for line in lines if line[66:].startswith("rocmbuild-tool/")}
    wheels = {HOUSE / name: sums[name] for name in sums if name.split("/")[1] == PYTHON}
    if not wheels:
        others = " or ".join(sorted({f"python{name.split('/')[1]}" for name in sums}))
        fail(
            3, f"This wheelhouse has no rocmbuild for Python {PYTHON}.", f"Run this with {others}."
        )
    for wheel, sha256 in wheels.items():
        if not wheel.is_file() or hashlib.sha256(wheel.read_bytes()).hexdigest() != sha256:
            fail(7, f"{wheel} is missing or has changed.", "Copy the wheelhouse again.")
    return wheels


def install(wheels, venv):
    mark = venv / "installed-from"
    if not mark.exists() and any(venv.glob("*")):
        fail(2, f"{venv} is not rocmbuild's, and would be replaced.", "Move it away.")
    venv.mkdir(parents=True, exist_ok=True)
    mark.write_text("")
    for name in ("bin", "lib"):
        shutil.rmtree(venv / name, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=venv.parent) as folder:
        with zipfile.ZipFile(next(w for w in wheels if w.name.startswith("uv-"))) as archive:
            member = next(name for name in archive.namelist() if name.endswith("/scripts/uv"))
            uv = Path(archive.extract(member, folder))
        uv.chmod(0o755)
        for words in (
            ["venv", "--no-project", "--allow-existing", "--python", sys.executable, venv],
            ["pip", "install", "--python", venv, "--no-index", "--no-deps", *wheels],
        ):
            command = [uv, "--quiet", "--offline", "--no-config", "--no-cache", *words]
            if subprocess.run(command, env={"TMPDIR": folder, "PATH": os.defpath}).returncode:
                fail(3, f"rocmbuild can't be installed in {venv}.", "See uv's message above.")


def main():
    wheels = checked_wheels()
    data = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share")
    venv, wanted = data / "rocmbuild-tool", "\n".join([sys.executable, *sorted(wheels.values())])
    program, mark = venv / "bin/rocmbuild", venv / "installed-from"
    if not (program.exists() and mark.exists() and mark.read_text() == wanted):
        install(wheels, venv)
        mark.write_text(wanted)
    link = Path.home() / ".local/bin/rocmbuild"
    if not os.path.lexists(link):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(program)
    shown = link if link.resolve() == program.resolve() else program
    print(f"rocmbuild is installed as {shown}", file=sys.stderr, flush=True)
    os.execv(program, [program, "install", HOUSE, "--python", sys.executable, *sys.argv[1:]])


main()
