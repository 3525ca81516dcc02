"""Install and manage a vLLM server as a systemd user service."""

import contextlib
import getpass
import itertools
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

import platformdirs
from msgspec import Struct
from msgspec.structs import replace

from rocmbuild import credentials, files, process
from rocmbuild.builds.store import Build, BuildStore
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import HostError, UsageError
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.process import Completed, Task
from rocmbuild.serving import command, flags
from rocmbuild.serving.client import KEY_VARIABLE
from rocmbuild.serving.launch import Launch, LaunchWatcher, Tuned, approved
from rocmbuild.serving.plan import SECRET_FLAGS
from rocmbuild.serving.request import ServeRequest

# A restart waits for the server to stop, which systemd forces after TimeoutStopSec.
_SYSTEMCTL_SECONDS = 120
# The options that a unit doesn't take over as they were typed.
_NOT_REPEATED = ("--service", "--dry-run", "--json", "--update", "--work-dir", "--container")
_VARIABLES = (
    *command.PASSED,
    *command.NETWORK,
    *command.ENGINE_CLIENT,
    "ROCMBUILD_*",
    "XDG_*_HOME",
)
_FIRST_LINE = "# Written by rocmbuild serve --service. Running that again replaces this file."
_UNIT = """\
{first_line}
[Unit]
Description=vLLM server ({name})
# The network, the hub or the GPU may be late at boot, so systemd must not give up.
StartLimitIntervalSec=0
X-FollowsCurrentBuildOf={follows}

[Service]
Type=exec
WorkingDirectory=-{folder}
EnvironmentFile={variables}
ExecStart={command}
Restart=on-failure
RestartSec=15
# Exit code 2 is wrong usage, which a restart doesn't cure.
RestartPreventExitStatus=2
# Only rocmbuild gets the signal. It gives vLLM 30 s to end, and exits with 128 plus the number.
KillMode=mixed
KillSignal=SIGTERM
TimeoutStopSec=45
SuccessExitStatus=143

[Install]
WantedBy=default.target
"""


class Service(Struct, frozen=True):
    name: str
    """The unit's name, as systemctl takes it."""

    @property
    def unit_file(self) -> Path:
        return _units() / self.name

    @property
    def variables_file(self) -> Path:
        """The service's environment file. It holds the secrets, so only the user can read it."""
        return platformdirs.user_config_path("rocmbuild") / Path(self.name).with_suffix(".env")

    def unit(self, argv: Sequence[str], folder: Path, follows: Path | None) -> str:
        """Return the text of the unit file.

        `follows` is the work folder whose current build the service serves, if any.
        """
        for path in (folder, self.variables_file):
            if re.search(r"[\n\r]|[\s\\]$", str(path)):
                raise UsageError(
                    f"systemd can't use the path {str(path)!r}.", "Use another folder."
                )
        return _UNIT.format(
            first_line=_FIRST_LINE,
            name=self.name.removesuffix(".service"),
            follows=files.digest(follows) if follows else "none",
            folder=str(folder).replace("%", "%%"),
            variables=str(self.variables_file).replace("%", "%%"),
            command=" ".join(map(_quoted, argv)),
        )

    def key(self) -> str:
        """Return the API key of the installed service, or "" if there is none."""
        text = self.variables_file.read_text() if self.variables_file.exists() else ""
        found = re.search(rf"(?m)^{KEY_VARIABLE}=(?:\"((?:\\.|[^\"\\])*)\"|'(.*)'|(.*))", text)
        return re.sub(r"\\(.)", r"\1", found[found.lastindex or 0]).strip() if found else ""

    def options(self) -> dict[str, str]:
        """Return the options of the installed service's `serve`, and its working `folder`."""
        fields = dict(re.findall(r"(?m)^(\w+)=(.*)", self.unit_file.read_text(errors="replace")))
        words = itertools.takewhile("--".__ne__, _words(fields.get("ExecStart", "")))
        folder = fields.get("WorkingDirectory", "").removeprefix("-").replace("%%", "%")
        return dict(word.partition("=")[::2] for word in words) | {"folder": folder}

    def is_active(self) -> bool:
        return self.unit_file.exists() and _systemctl("is-active", self.name, check=False).ok

    def install(self, unit: str, variables: Mapping[str, str]) -> None:
        """Write the unit and environment files, then enable and start or restart the service."""
        self._require_ours()
        _systemctl("show", "--property=Version")  # Without systemd, nothing is written.
        escaped = {name: re.sub(r'["\\`$]', r"\\\g<0>", text) for name, text in variables.items()}
        # The unit's first line is the record that both files are rocmbuild's, so it comes first.
        if not self.unit_file.exists():
            files.write(self.unit_file, unit)
        with files.replacing(self.variables_file) as draft:
            draft.touch(0o600)
            draft.write_text("".join(f'{name}="{text}"\n' for name, text in escaped.items()))
        files.write(self.unit_file, unit)
        _systemctl("daemon-reload")
        _systemctl("enable", self.name)
        _systemctl("reset-failed", self.name, check=False)
        _systemctl("restart", self.name)

    def remove(self) -> None:
        if not self.unit_file.exists():
            others = ", ".join(service.name for service in installed()) or "none"
            fix = f"Name the model as you did with --service. The installed services: {others}."
            raise UsageError(f"There is no service {self.name}.", fix)
        self._require_ours()
        _systemctl("disable", "--now", self.name)
        for file in (self.variables_file, self.unit_file):
            files.remove(file)
        _systemctl("daemon-reload")

    def _require_ours(self) -> None:
        for file in filter(os.path.lexists, (self.unit_file, self.variables_file)):
            if self not in installed():
                raise UsageError(f"rocmbuild didn't write {file}.", "Rename that file.")


class Installation(Struct, frozen=True):
    service: Service
    launch: Launch
    unit: str
    """The text of the unit file."""
    variables: tuple[str, ...]
    """The names in the environment file."""


class ServiceWatcher(LaunchWatcher, Protocol):
    def installing(self, new: Installation) -> None: ...


def install(
    request: ServeRequest, options: Mapping[str, object], tuned: Tuned, watcher: ServiceWatcher
) -> Installation:
    """Check the server, and install a service that runs the same `serve` command.

    `options` has the value of each option that the user typed, by its flag.
    """
    service, settings = named(request.name), request.settings
    request = replace(request, access=replace(request.access, kept_key=service.key()))
    is_running = not request.dry_run and service.is_active()
    launch = approved(request, tuned, watcher, is_running=is_running)
    public = [one for one in flags.parse(request.given, "") if one.name not in SECRET_FLAGS]
    # Everyone can read a unit, so a secret in a flag goes to the environment file.
    words, hidden = credentials.set_aside([word for one in public for word in one.words])
    argv = [*_serve_command(request, options), *(["--", *words] if words else [])]
    follows = not (launch.inputs.container or settings.venv) and request.build in (None, "current")
    unit = service.unit(argv, Path.cwd(), settings.work_dir if follows else None)
    variables = process.inherited(*_VARIABLES) | launch.plan.secrets | hidden
    variables["PATH"] = process.search_path()
    watcher.installing(new := Installation(service, launch, unit, tuple(sorted(variables))))
    if not request.dry_run:
        _require_systemd()
    for advice in filter(None, (_lingering_advice(request.view), _cache_advice(Path(sys.prefix)))):
        watcher.note(Note(advice, warning=True))
    if not request.dry_run:
        service.install(unit, variables)
    return new


def named(model: str) -> Service:
    """Return the service for a recipe's name, a model's id or a folder."""
    if model.startswith(("/", "~", ".")) or ("/" in model and Path(model).is_dir()):
        folder = os.path.normpath(files.expand(model).absolute())
        model = f"{Path(folder).name[:80]}-{files.digest(folder)}"
    plain = re.sub(r"[^a-z0-9.]+", "-", model.lower()).strip("-.")
    return Service(f"rocmbuild-{plain[:200] or files.digest(model)}.service")


def installed(holding: str = "") -> list[Service]:
    """Return the services that rocmbuild wrote and whose unit file contains `holding`."""
    units = (file for file in sorted(_units().glob("rocmbuild-*.service")) if file.is_file())
    texts = {file.name: file.read_text(errors="replace") for file in units}
    return [Service(n) for n, text in texts.items() if _FIRST_LINE in text and holding in text]


def served_builds(store: BuildStore) -> dict[Path, str]:
    """Return the unit's name for each environment that a service's --build or --venv names."""
    found = {}
    for unit in installed():
        options = unit.options()
        if venv := options.get("--venv"):
            found[Path(options["folder"], venv).resolve()] = unit.name
        elif options.get("--work-dir") == str(store.workspace.root) and "--build" in options:
            with contextlib.suppress(UsageError):
                found[store.find(options["--build"]).venv] = unit.name
    return found


def follow_switch(work: Path, build: Build, replaced: Build | None) -> list[str]:
    """Restart the services that `use` has given another build, and return them."""
    # A restart would only stop a service, since serve refuses a failed build.
    return restart_followers(work) if replaced and not build.failed else []


def restart_followers(work: Path) -> list[str]:
    """Restart the running services that serve the current build of `work`, and return them."""
    following = installed(f"X-FollowsCurrentBuildOf={files.digest(work)}\n")
    running = [service.name for service in following if service.is_active()]
    if running:
        _systemctl("try-restart", *running)
    return running


def _serve_command(request: ServeRequest, options: Mapping[str, object]) -> list[str]:
    work = request.settings.work_dir
    argv = [sys.executable, "-P", "-m", "rocmbuild", "serve", request.name, f"--work-dir={work}"]
    repeated = {flag: value for flag, value in options.items() if flag not in _NOT_REPEATED}
    # These may have been typed as whole addresses, with a login or a token.
    access = request.access
    allowed = {"host": access.hosts, "origin": access.origins, "media": access.media}
    repeated |= {f"--allow-{what}": names for what, names in allowed.items()}
    if request.build:
        repeated["--build"] = BuildStore(Workspace(work)).lasting_name(request.build)
    for flag, value in repeated.items():
        if isinstance(value, bool):
            argv.append(flag if value else f"--no-{flag.removeprefix('--')}")
        else:
            argv += [f"{flag}={one}" for one in (value if isinstance(value, tuple) else [value])]
    return argv if request.image is None else [*argv, "--container", request.image]


def _require_systemd() -> None:
    if not shutil.which("systemctl", path=process.search_path()):
        raise HostError(
            "--service needs systemd, and this machine has no systemctl.",
            "Add --dry-run to print the unit, and give its ExecStart to your own supervisor.",
        )


def _lingering_advice(view: HostView) -> str | None:
    """Return a warning if the user's services run only while the user is logged in."""
    if view.exists(Path("/var/lib/systemd/linger", getpass.getuser())):
        return None
    return (
        "Lingering is off, so the service stops when you log out and doesn't start at boot."
        " To turn it on, run: loginctl enable-linger"
    )


def _cache_advice(environment: Path) -> str | None:
    """Return a warning if rocmbuild's `environment` lies in the user's cache, as under uvx."""
    if not environment.resolve().is_relative_to(platformdirs.user_cache_path().resolve()):
        return None
    return (
        f"The service runs rocmbuild from {environment}, and stops working when that cache is"
        " cleared. Install it with scripts/rocmbuild, or after uv tool install."
    )


def _units() -> Path:
    return platformdirs.user_config_path("systemd") / "user"


def _quoted(word: str) -> str:
    """Quote `word` for a systemd command line, where % and $ would be expanded."""
    if re.fullmatch(r"[\w./=:,+@-]+", word, re.ASCII):
        return word
    escaped = re.sub(r"""[\x00-\x1f"\\;]""", lambda found: f"\\x{ord(found[0]):02x}", word)
    return '"' + escaped.replace("%", "%%").replace("$", "$$") + '"'


def _words(line: str) -> list[str]:
    """Return the words of a command line that `_quoted` wrote."""

    def plain(found: re.Match[str]) -> str:
        return chr(int(found[1], 16)) if found[1] else found[0][0]

    words = re.findall(r'"[^"]*"|\S+', line)
    return [re.sub(r"\\x([0-9a-f]{2})|%%|\$\$", plain, word.strip('"')) for word in words]


def _systemctl(*words: str, check: bool = True) -> Completed:
    env = process.inherited("DBUS_SESSION_BUS_ADDRESS")
    result = Task().run(["systemctl", "--user", *words], env=env, timeout=_SYSTEMCTL_SECONDS)
    if result.timed_out:
        raise HostError(
            f"systemctl --user {words[0]} gave no answer in {_SYSTEMCTL_SECONDS} s.",
            "See systemctl --user list-jobs, and run the command again.",
        )
    if check and not result.ok:
        raise HostError(
            f"systemctl --user {words[0]} failed: {' '.join(result.tail.split())}",
            "A user service needs systemd and your own login, as by ssh and not by su or sudo.",
        )
    return result
