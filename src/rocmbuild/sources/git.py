"""Source trees from git, through a bare copy in the cache, and the user's own checkout."""

import contextlib
import os
import posixpath
import re
import shlex
from collections.abc import Callable, Iterator
from datetime import date
from pathlib import Path
from typing import Self

from msgspec import Struct
from packaging.version import Version

from rocmbuild import files, network, owned, stored
from rocmbuild.credentials import login_of, storable, without_credentials
from rocmbuild.errors import FetchError, UsageError
from rocmbuild.process import DOWNLOAD_SECONDS, GIT, Argv, Completed, Task, inherited
from rocmbuild.sources import trees
from rocmbuild.stacks.catalogue import Facts

_DESCRIBE = ("describe", "--tags", "--long", "--match=v[0-9]*")
LAST_CHANGE = ("log", "-1", "--no-show-signature", "--format=%cs")
# With these variables, git reads no settings, attributes or templates of the user's or the
# system's. Those convert line ends, run filters, and leave files out of an archive.
NO_SETTINGS = {
    **dict.fromkeys(("HOME", "XDG_CONFIG_HOME"), os.devnull),
    **dict.fromkeys(("GIT_CONFIG_NOSYSTEM", "GIT_ATTR_NOSYSTEM"), "1"),
    "GIT_TEMPLATE_DIR": "",
}
# git would wait for a silent server for good.
_SLOWEST = {"GIT_HTTP_LOW_SPEED_LIMIT": "500", "GIT_HTTP_LOW_SPEED_TIME": "300"}


class GitRef(Struct, frozen=True):
    url: str
    ref: str

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `URL@REF`, also in pip's `git+` spelling. With no ref, the default branch."""
        pattern = r"(?:git\+)?(\w+://[^/]*/[^@#]*|git@[^@#]+|/[^@#]*)(?:[@#](\w[^\s:]*))?"
        if not (match := re.fullmatch(pattern, text)):
            raise UsageError(f"{text} is not a git address.", "Write it as URL@REF.")
        return cls(match[1], match[2] or "HEAD")

    def __str__(self) -> str:
        return f"{storable(self.url)}@{self.ref}"


class Commit(Struct, frozen=True):
    hash: str
    version: str | None
    """The version that the repository's tags give the commit."""
    facts: Facts | None = None
    """None in a pin that an earlier rocmbuild wrote, and for a repository that isn't vLLM's."""


class PinnedRefs(Struct, frozen=True):
    """The commit to which each git ref is pinned in a work folder, until it is upgraded."""

    folder: Path

    def get(self, source: GitRef) -> Commit | None:
        return stored.recall(self._file(source), Commit)

    def set(self, source: GitRef, commit: Commit) -> None:
        # A build of the former commit can then be made again without the repository.
        if (old := self.get(source)) and old.hash != commit.hash:
            stored.write(self._file(GitRef(source.url, old.hash)), old)
        stored.write(self._file(source), commit)

    def _file(self, source: GitRef) -> Path:
        return self.folder / f"{files.digest(str(source))}.json"


class Git(Struct, frozen=True):
    task: Task
    cache: Path
    pins: PinnedRefs
    offline: bool

    def commit(self, source: GitRef, *, newest: bool = False) -> Commit:
        """Return the commit that `source` is pinned to. The first call, or `newest`, pins it."""
        if not newest and (pinned := self.pins.get(source)):
            return pinned
        with self._copy_of(source.url) as repository:
            found = repository.find(source, offline=self.offline)
            if not self.offline:  # The version comes from the tags, which may have changed.
                repository.fetch(source, "+refs/tags/*:refs/tags/*", "--prune")
            described = repository.git(*_DESCRIBE, found)
        self.pins.set(source, commit := Commit(found, version_in(described.stdout)))
        return commit

    def export(self, url: str, commit: str, target: Path) -> None:
        """Put the files of a commit, and those of its submodules, in the folder `target`."""
        source = GitRef(url, commit)
        target.parent.mkdir(parents=True, exist_ok=True)
        with self._copy_of(url) as repository:
            repository.find(source, offline=self.offline)
            failed = FetchError(f"Can't read {source}.", f"Delete {repository.path} and run again.")
            repository.unpack(commit, target, failed)
            submodules = repository.submodules(url, commit)
        for path, submodule in submodules.items():
            if not (target / path).resolve().is_relative_to(target.resolve()):
                raise FetchError(f"{source} has a submodule outside its tree.", "Check its source.")
            self.export(submodule.url, submodule.ref, target / path)

    def export_folder(self, source: GitRef, folder: str, target: Path, newest: bool) -> str:
        """Put one folder of the pinned commit in `target`, and return the commit.

        The first call, or `newest`, pins `source`. No history is fetched if that can be avoided.
        """
        pinned = self.pins.get(source)
        wanted = GitRef(source.url, pinned.hash) if pinned and not newest else source
        is_fixed = re.fullmatch(r"[0-9a-f]{40}", wanted.ref)
        with self._copy_of(source.url, "-shallow") as shallow:
            pointer = _pointer_to(wanted)
            name = wanted.ref if is_fixed else pointer
            if not (self.offline or (is_fixed and shallow.hash_of(name))):
                fetched = shallow.fetch(wanted, f"+{wanted.ref}:{pointer}", "--depth=1")
                if not fetched.ok and shallow.hash_of(name):
                    self.task.note(f"Can't fetch {source}; the cached copy is used.", warning=True)
            found = shallow.hash_of(name)
        commit = found or self.commit(wanted, newest=newest).hash  # A short hash needs the history.
        if not (pinned and pinned.hash == commit):
            self.pins.set(source, Commit(commit, None))
        with self._copy_of(source.url, "-shallow" if found else "") as copy:
            if not found:
                copy.find(GitRef(source.url, commit), offline=self.offline)
            failed = FetchError(f"{source} has no folder {folder}.", "Check that address.")
            copy.unpack(f"{commit}:{folder}", target, failed)
        return commit

    @contextlib.contextmanager
    def reading(self, url: str, commit: str) -> Iterator[tuple[Callable[[str], str], date | None]]:
        """Yield a function that returns the text of a commit's file, and the day on which the
        commit's requirements last changed."""
        with self._copy_of(url) as repository:
            repository.find(GitRef(url, commit), offline=self.offline)
            changed = date_in(repository.git(*LAST_CHANGE, commit, "--", "requirements").stdout)
            yield lambda name: repository.git("show", f"{commit}:{name}").stdout, changed

    def folder_of(self, url: str) -> Path:
        """Return the bare copy of the repository at `url`."""
        return self.cache / "git" / files.digest(without_credentials(url))

    @contextlib.contextmanager
    def _copy_of(self, url: str, variant: str = "") -> Iterator["_BareCopy"]:
        path = Path(f"{self.folder_of(url)}{variant}")
        ledger = owned.Ledger(self.cache, "cache")
        ledger.claim(path).mkdir(parents=True, exist_ok=True)
        with files.locked(ledger.claim(path.with_suffix(".lock"))):
            repository = _BareCopy(self.task, path)
            repository.git("init", "--quiet", "--bare")
            yield repository


class _BareCopy(Struct, frozen=True):
    task: Task
    path: Path

    def git(self, *argv: str | Path, error: FetchError | None = None) -> Completed:
        env = NO_SETTINGS | {"GIT_DIR": str(self.path)}
        return self.task.run(["git", *argv], env=env, capture=True, or_raise=error)

    def unpack(self, tree: str, target: Path, error: FetchError) -> None:
        archive = target.with_name(f".{target.name}.tar")
        self.git("archive", "--prefix=tree/", "--output", archive, tree, error=error)
        trees.unpack(archive, target)
        archive.unlink()

    def fetch(
        self, source: GitRef, refs: str, *options: str, error: FetchError | None = None
    ) -> Completed:
        """Fetch `refs` from the repository of `source`. No login goes over plain http."""
        network.refuse_login_in_clear(url := source.url)
        if network.is_in_clear(url) and not re.fullmatch(r"[0-9a-f]{40}", source.ref):
            raise UsageError(
                f"{source} is not encrypted and names no full commit hash, so anyone on the network"
                " could swap its code.",
                "End the address with @ and the commit's 40 digits, which git rev-parse prints in a"
                " copy that you trust. Or use https or ssh.",
            )
        # Only a fetch needs the user's settings: the mirrors, proxies and logins.
        own = {"GIT_TERMINAL_PROMPT": "0", "GIT_DIR": str(self.path)}
        env = network.with_loopback_direct(inherited(*GIT)) | own

        def ask(*words: str) -> str:
            return self.task.run(["git", *words], env=env, capture=True).stdout

        real = ask("ls-remote", "--get-url", without_credentials(url))  # After any insteadOf.
        network.refuse_login_in_clear(real)
        if network.is_in_clear(real):
            # git would offer what netrc, a credential helper or http.extraHeader has for the host.
            proxy = ask("config", "--get-urlmatch", "http.proxy", real)
            url = real
            env = inherited("*_PROXY", "*_proxy", "GIT_SSL_*", "SSL_*") | NO_SETTINGS | own
            env |= {"http_proxy": proxy} if proxy else {}
            rule = "http.followRedirects=initial"
        elif network.origin_of(real)[0] == "http":  # A redirect could lead off loopback.
            rule = "http.followRedirects=false"
        else:
            rule = "protocol.http.allow=never"
        words, login = _with_login_apart(["-c", rule, "fetch", "--quiet", *options, url, refs])
        result = self.task.run(
            ["git", *words],
            env=env | login | _SLOWEST,
            timeout=DOWNLOAD_SECONDS,
            capture=True,
            or_raise=error,
        )
        if result.timed_out:
            raise network.TimedOut(str(source), "git didn't finish in time")
        return result

    def find(self, source: GitRef, *, offline: bool) -> str:
        """Return the hash of the newest commit of `source`, and fetch it if need be."""
        pointer = _pointer_to(source)
        is_hash = re.fullmatch(r"[0-9a-f]{7,40}", source.ref)
        if not offline and not (is_hash and self.hash_of(source.ref)):
            options = ("--force", "--tags")
            if not self.fetch(source, f"{source.ref}:{pointer}", *options).ok:
                # A short hash can't be asked for by name.
                unreachable = FetchError(
                    f"Can't fetch {source.url}.", "Check the address, or pass --offline."
                )
                self.fetch(source, "+refs/heads/*:refs/heads/*", *options, error=unreachable)
                # The server answers, so either the error was temporary or the branch is gone.
                if not is_hash and not self.fetch(source, f"{source.ref}:{pointer}", *options).ok:
                    pointer = ""
        if found := (pointer and self.hash_of(pointer)) or (is_hash and self.hash_of(source.ref)):
            return found
        raise FetchError(
            f"{source} is not in the cache." if offline else f"{source} names no commit.",
            "Run once without --offline."
            if offline
            else "Check the branch, tag or commit. If it was rewritten, pass --upgrade-source.",
        )

    def submodules(self, url: str, commit: str) -> dict[str, GitRef]:
        """Return the address and the commit of each submodule, by its path."""
        listed = self.git("config", "--list", "--blob", f"{commit}:.gitmodules").stdout
        paths = re.findall(r"(?m)^submodule\.(.+)\.path=(.+)$", listed)
        addresses = dict(re.findall(r"(?m)^submodule\.(.+)\.url=(.+)$", listed))
        found = {}
        for name, path in paths:
            entry = self.git("ls-tree", commit, "--", path).stdout.split()
            if entry[1:2] == ["commit"]:
                found[path] = GitRef.parse(
                    f"{submodule_address(url, addresses.get(name, ''))}@{entry[2]}"
                )
        return found

    def hash_of(self, name: str) -> str:
        return self.git("rev-parse", "--quiet", "--verify", f"{name}^{{commit}}").stdout


def submodule_address(parent: str, submodule: str) -> str:
    """Return a submodule's address, which may be relative to its parent's."""
    if not submodule.startswith(("./", "../")):
        return submodule
    host, path = re.split(r"(?<![:/])(?=/)|(?<=:)(?!/)|(?<=://)(?=/)", parent, maxsplit=1)
    return host + posixpath.normpath(f"{path}/{submodule}")


def date_in(logged: str) -> date | None:
    """Return the date in the output of `git` with LAST_CHANGE."""
    return date.fromisoformat(logged) if logged else None


def version_in(described: str) -> str | None:
    """Return the version for the output of `git describe --long`.

    A commit after a tag sorts after that tag, and before any release that could follow it.
    """
    tag, _, rest = described.rpartition("-g")[0].rpartition("-")
    try:
        version, later = Version(Version(tag).public), int(rest)
    except ValueError:
        return None
    if not later:
        return str(version)
    if version.dev is not None:
        return f"{str(version).rpartition('.dev')[0]}.dev{version.dev + later}"
    post = 0 if version.post is None else version.post + 1
    return f"{str(version).partition('.post')[0]}.post{post}.dev{later}"


def checkout_version(task: Task, folder: Path) -> str | None:
    if not (folder / ".git").exists():
        return None
    argv: Argv = ["git", "--git-dir", folder / ".git", *_DESCRIBE]
    return version_in(task.run(argv, env=NO_SETTINGS, capture=True).stdout)


def requirements_date(task: Task, folder: Path) -> date | None:
    """Return the day on which a checkout's requirements last changed, unless that is unknown."""
    if not (folder / ".git").exists():
        return None
    git: Argv = ["git", "--no-optional-locks", "--git-dir", folder / ".git", "--work-tree", folder]

    def ask(*words: str) -> str:
        return task.run([*git, *words, "--", "requirements"], cwd=folder, capture=True).stdout

    is_edited = ask("status", "--porcelain", "--untracked-files=normal")
    return None if is_edited else date_in(ask(*LAST_CHANGE))


def require_trusted(task: Task, folder: Path) -> None:
    """Raise if git distrusts the checkout's owner, since setuptools-scm would fail the build."""
    ask = ["git", "-C", str(folder), "rev-parse"]
    if (folder / ".git").exists() and "safe.directory" in task.run(ask).tail:
        raise UsageError(
            f"{folder} is another user's, so git refuses to work in it.",
            "Leave out --editable. Or, if you trust the folder, run:"
            f" git config --global --add safe.directory {shlex.quote(str(folder))}",
        )


def _with_login_apart(words: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return git's arguments with no login in the address, and the variables that hold the login.

    Every user can read a command line, and git repeats the address on those of its helpers.
    """
    address = next((word for word in words if re.match(r"(?i)https?://", word)), "")
    if not (login := login_of(address)):
        return words, {}
    (user, password), plain = login, without_credentials(address)
    section = f"credential.{'/'.join(plain.split('/')[:3])}"
    # An empty value turns the user's own helpers off. With no password given, they come first.
    helpers = [""] * bool(password) + ['!f() { printf "password=%s\\n" "$LOGIN_PASSWORD"; }; f']
    options = [word for helper in helpers for word in ("-c", f"{section}.helper={helper}")]
    options.append(f"--config-env={section}.username=LOGIN_USER")
    words = [*options, *(plain if word == address else word for word in words)]
    return words, {"LOGIN_USER": user, "LOGIN_PASSWORD": password}


def _pointer_to(source: GitRef) -> str:
    """Return the ref in which a bare copy keeps what was last fetched for `source`."""
    return f"refs/asked/{files.digest(source.ref)}"
