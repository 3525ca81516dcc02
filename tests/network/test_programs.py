"""What uv, git and the hub's client may send, and how long other programs and locks may take."""

import importlib
import subprocess
import sys
from pathlib import Path

import pytest
from huggingface_hub import constants

from rocmbuild import files, process
from rocmbuild.errors import BusyError, FetchError, HostError, UsageError
from rocmbuild.models import hub
from rocmbuild.packages import resolver
from rocmbuild.packages.fetcher import Fetcher
from rocmbuild.packages.pins import Pin
from rocmbuild.packages.uv import Python, Uv
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import git as gits
from rocmbuild.sources.git import Git, GitRef, PinnedRefs
from rocmbuild.wheels import write
from tests.network.kit import FAR, answer

PYTHON = Python(Path(sys.executable), "{}.{}".format(*sys.version_info))
NETRC = f"machine {FAR} login me password hunter2"
CHALLENGE = answer(b"", 401, 'WWW-Authenticate: Basic realm="all"')


@pytest.fixture
def uv(tmp_path, monkeypatch):
    monkeypatch.setenv("UV_DEFAULT_INDEX", f"https://{FAR}/simple/")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Uv(Task(), files.fresh(tmp_path / "scratch"), cache=tmp_path / "uv")


@pytest.mark.parametrize(
    ("variables", "texts"),
    [
        ({"UV_DEFAULT_INDEX": f"http://me:hunter2@{FAR}/"}, {}),
        ({"UV_FIND_LINKS": f"http://me:hunter2@{FAR}/"}, {}),
        ({"UV_INDEX": f"my-own=http://{FAR}/", "UV_INDEX_MY_OWN_PASSWORD": "hunter2"}, {}),
        ({"UV_DEFAULT_INDEX": f"http://{FAR}/"}, {".netrc": NETRC}),
        ({}, {"config/uv/uv.toml": f'[pip]\nextra-index-url = ["http://me:hunter2@{FAR}/"]'}),
        ({}, {"uv.toml": f'[[index]]\nurl = "http://{FAR}/"', ".netrc": NETRC}),
    ],
)
def test_uv_is_not_started_if_it_would_send_a_login_in_clear(
    serve, uv, tmp_path, monkeypatch, variables, texts
):
    server = serve(lambda *_: CHALLENGE)
    monkeypatch.delenv("UV_NO_CONFIG")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    for name, text in texts.items():
        files.write(tmp_path / name, text)
    with pytest.raises(UsageError, match="unencrypted"):
        uv.resolve(PYTHON, ["a"])
    assert server.seen == []


def test_uv_takes_no_netrc_login_to_a_locks_plain_link(serve, uv, tmp_path):
    server = serve(lambda *_: CHALLENGE)
    files.write(tmp_path / ".netrc", NETRC)
    uv.make_venv(PYTHON, tmp_path / "env")
    with pytest.raises(UsageError, match="unencrypted"):
        uv.sync(
            PYTHON,
            tmp_path / "env",
            [Pin("a", "1", "0" * 64, f"http://{FAR}/a-1-py3-none-any.whl")],
        )
    assert server.seen == []


def test_a_requirement_from_plain_http_needs_its_hash(serve, uv, tmp_path):
    wheel = write.make(tmp_path, "a", "1")
    server, wanted = serve(lambda *_: answer(wheel.read_bytes())), f"a @ http://{FAR}/{wheel.name}"
    fetcher = Fetcher(Task(), Settings(cache_dir=tmp_path / "cache"), uv.scratch)
    with pytest.raises(UsageError, match="has no hash"):
        resolver.resolve_extras(fetcher, PYTHON, [], [wanted])
    assert server.seen == []
    with pytest.raises(FetchError, match="has the hash"):
        resolver.resolve_extras(fetcher, PYTHON, [], [f"{wanted}#sha256={'0' * 64}"])
    (pin,) = resolver.resolve_extras(
        fetcher, PYTHON, [], [f"{wanted}#sha256={files.sha256(wheel)}"]
    )
    assert (f"a @ {pin.url}", pin.sha256) == (wanted, files.sha256(wheel))


@pytest.fixture
def git(tmp_path, monkeypatch, certificate):
    monkeypatch.setenv("GIT_SSL_CAINFO", str(certificate))
    files.write(tmp_path / ".netrc", NETRC)
    return Git(Task(), tmp_path / "cache", PinnedRefs(tmp_path / "pins"), offline=False)


def test_git_over_plain_http_needs_a_whole_hash_and_gets_no_login(serve, git, tmp_path):
    script = (
        "git init -qb main r; cd r; git -c user.name=a -c user.email=a commit -qm a --allow-empty"
    )
    script += "; git update-server-info; git rev-parse HEAD"
    commit = subprocess.check_output(script, shell=True, cwd=tmp_path, text=True).strip()
    files.write(tmp_path / ".gitconfig", "[http]\nextraHeader = Authorization: Bearer hunter2")

    def reply(url, _):
        file = tmp_path / "r/.git" / url.partition("/r.git/")[2].partition("?")[0]
        return (
            answer(file.read_bytes())
            if file.is_file()
            else CHALLENGE
            if "/r.git" not in url
            else answer(b"", 404)
        )

    server, url = serve(reply), f"http://{FAR}/r.git"
    for source in (
        f"{url}@main",
        f"{url}@{commit[:12]}",
        f"http://me:hunter2@{FAR}/r.git@{commit}",
    ):
        with pytest.raises(UsageError, match="encrypted"):
            git.commit(GitRef.parse(source))
    assert server.seen == []
    assert git.commit(GitRef(url, commit)).hash == commit
    with pytest.raises(FetchError):
        git.commit(GitRef(f"http://{FAR}/closed.git", commit))
    assert server.logins("http:") == set()


@pytest.mark.parametrize("way", ["redirect", "insteadOf"])
def test_git_takes_no_login_from_https_to_plain_http(serve, git, tmp_path, way):
    if way == "insteadOf":
        files.write(tmp_path / ".gitconfig", f'[url "http://{FAR}/"]\ninsteadOf = https://{FAR}/')
    server = serve(
        lambda url, _: (
            answer(b"", 302, f"Location: {url.replace('https:', 'http:')}")
            if url.startswith("https:")
            else CHALLENGE
        )
    )
    with pytest.raises(FetchError):
        git.commit(GitRef(f"https://me:hunter2@{FAR}/r.git", "main"))
    assert server.seen and server.logins("http:") == set()


def test_git_is_stopped_if_it_takes_too_long(serve, git, monkeypatch):
    monkeypatch.setattr(gits, "DOWNLOAD_SECONDS", 0.3)
    server = serve(lambda *_: server.drip(answer(length=False)))
    with pytest.raises(FetchError, match="in time"):
        git.commit(GitRef(f"{server.url}/r.git", "main"))


@pytest.fixture
def hub_at(monkeypatch):
    def point(url):
        monkeypatch.setenv("HF_ENDPOINT", url)
        importlib.reload(constants)

    yield point
    monkeypatch.undo()
    importlib.reload(constants)


HUB_CALLS = [
    lambda token: hub.newest_commit("a/b", "main", token),
    lambda token: hub.download_without_weights("a/b", "main", token, offline=False),
    lambda token: hub.tensor_headers("a/b", "main", token),
]


@pytest.mark.parametrize("source", ["flag", "variable", "stored"])
def test_a_hub_on_plain_http_gets_no_token(serve, hub_at, monkeypatch, source):
    server = serve(lambda *_: CHALLENGE)
    hub_at(f"http://{FAR}")
    if source == "variable":
        monkeypatch.setenv("HF_TOKEN", "hunter2")
    if source == "stored":
        files.write(Path(constants.HF_TOKEN_PATH), "hunter2")
    for call in (*HUB_CALLS, lambda token: hub.files_and_sizes("a/b", "main", token, list)):
        with pytest.raises(UsageError, match="unencrypted"):
            call("hunter2" if source == "flag" else None)
    assert server.seen == []


def test_a_hub_that_stalls_is_given_up(serve, hub_at, monkeypatch):
    server = serve(lambda *_: server.drip(answer(length=False)))
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(hub, "_SECONDS", 0.1)
    hub_at(server.url)
    assert hub.files_and_sizes("a/b", "main", None, list) is None
    for call in HUB_CALLS:
        with pytest.raises(FetchError, match="in time"):
            call(None)


def test_a_program_with_no_timeout_of_its_own_is_stopped_too(monkeypatch):
    monkeypatch.setattr(process, "LONGEST_SECONDS", 0.05)
    with pytest.raises(HostError, match="sleep didn't finish"):
        Task().run(["sleep", "60"])


def test_the_wait_for_a_lock_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LOCK_SECONDS", 0.05)
    with files.locked(lock := tmp_path / "lock"), pytest.raises(BusyError), files.locked(lock):
        pass
