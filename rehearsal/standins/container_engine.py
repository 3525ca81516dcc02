"""A stand-in for a container engine: build/Containerfile's own steps, run in a throw-away root.

It shows that the commands work. FROM is replaced by a Debian root, and no image is made.
"""

import contextlib
import json
import os
import re
import shlex
import ssl
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from rehearsal.places import CHECKOUT, HOME
from rocmbuild import process

_SUDO = ["sudo", "--preserve-env"] if os.geteuid() else []
# The mount lasts only as long as the command, and the root below it is never written to.
_OVERLAY = 'mount -t overlay overlay -o "$1" "$2" && shift 2 && exec "$@"'
_CONTEXT, _CERTIFICATES = "/run/context", "/run/certificates"
_TRUST = ("SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE")


def instructions(text: str) -> Iterator[tuple[str, str]]:
    lines = [line for line in text.splitlines() if not line.lstrip().startswith("#")]
    for line in "\n".join(lines).replace("\\\n", "").splitlines():
        if line.strip():
            keyword, rest = line.split(maxsplit=1)
            yield keyword.upper(), rest


@dataclass
class StandinEngine:
    base: Path
    scratch: Path
    python: Path
    """Lent to the root, whose own is of another version, and where uv may be unable to fetch."""
    contexts: dict[str, Path]
    given: dict[str, str]
    arguments: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(
        default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "HOME": "/root"}
    )
    entrypoint: list[str] = field(default_factory=list)

    def step(self, keyword: str, rest: str) -> None:
        if keyword == "FROM":
            self.arguments.clear()
            self.require(["ln", "-s", str(self.python), "/usr/local/bin/"])
        elif keyword == "ARG":
            name, has_default, default = shlex.split(rest)[0].partition("=")
            if has_default or name in self.given:
                self.arguments[name] = self.given.get(name, default)
        elif keyword == "ENV":
            pairs = [word.partition("=") for word in self._words(rest)]
            self.env |= {name: value for name, _, value in pairs}
        elif keyword == "COPY" and not rest.startswith("--"):
            self._copy(*self._words(rest))
        elif keyword == "RUN":
            self._shell(rest)
        elif keyword == "ENTRYPOINT":
            self.entrypoint = json.loads(rest)
        elif keyword != "EXPOSE":
            raise SystemExit(f"The stand-in engine doesn't know {keyword} {rest}.")

    def require(
        self, argv: Sequence[str], options: Sequence[str] = (), env: dict[str, str] | None = None
    ) -> None:
        upper, work, merged = (self.scratch / name for name in ("upper", "work", "merged"))
        for folder in (upper, work, merged):
            folder.mkdir(exist_ok=True)
        layers = f"lowerdir={self.base},upperdir={upper},workdir={work}"
        prefix, variables = str(self.python.parent.parent), (env or {}) | self.env
        command = [
            *(*_SUDO, "unshare", "--mount", "sh", "-c", _OVERLAY, "sh", layers, str(merged)),
            *("bwrap", "--bind", str(merged), "/", "--dev", "/dev", "--proc", "/proc"),
            *("--ro-bind", "/sys", "/sys", "--ro-bind", prefix, prefix, "--chdir", "/"),
            *("--tmpfs", "/run", "--unshare-pid", "--die-with-parent", *options),
            *("--setenv", "PATH", variables.pop("PATH"), *argv),
        ]
        # Variables go by the environment, since a mirror's address may hold credentials.
        if code := subprocess.run(command, env=variables | {"PATH": "/usr/bin:/bin"}).returncode:
            raise SystemExit(f"That ended with exit code {code}.")

    def _words(self, text: str) -> list[str]:
        return [Template(word).substitute(self.arguments | self.env) for word in shlex.split(text)]

    def _copy(self, *paths: str) -> None:
        *sources, target = paths
        # Of a folder, COPY takes the contents.
        inside = [f"{_CONTEXT}/{s}{'/.' if (CHECKOUT / s).is_dir() else ''}" for s in sources]
        whole = target.endswith("/") or inside[0].endswith("/.")
        self.require(["mkdir", "-p", target if whole else str(Path(target).parent)])
        self.require(["cp", "-R", *inside, target], ["--ro-bind", str(CHECKOUT), _CONTEXT])

    def _shell(self, text: str) -> None:
        trusted = os.environ.get("SSL_CERT_FILE") or ssl.get_default_verify_paths().cafile or ""
        options = ["--ro-bind", trusted, _CERTIFICATES]
        for name in ("/etc/resolv.conf", "/etc/hosts"):
            options += ["--ro-bind-try", name, name]
        while match := re.match(r"--mount=(\S+)\s+", text):
            mount = dict(part.split("=", 1) for part in match[1].split(","))
            if mount["type"] == "bind":
                options += ["--ro-bind", str(self.contexts[mount["from"]]), mount["target"]]
            elif mount["type"] != "secret":  # No secret is given, so an engine would mount none.
                raise SystemExit(f"The stand-in engine doesn't know {match[0]}.")
            text = text[match.end() :]
        network = process.inherited("*_PROXY", "*_proxy") | dict.fromkeys(_TRUST, _CERTIFICATES)
        self.require(["/bin/sh", "-c", text], options, network | self.arguments)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    HOME.mkdir(parents=True, exist_ok=True)
    folder = tempfile.mkdtemp(prefix="image-", dir=HOME)
    try:
        yield Path(folder)
    finally:
        subprocess.run([*_SUDO, "rm", "-rf", "--one-file-system", folder], check=True)
