"""A secret goes only to the program that needs it.

Each way in gets a marker of its own. The commands run as a user runs them, and then every output,
file, command line and child's environment is searched for the markers.

SECRETS_COMMIT=759aee6 tests the program of that commit.
"""

import base64
import io
import json
import os
import re
import shutil
import sys
import tarfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import psutil
import pytest

from rocmbuild import files
from tests import world as worlds
from tests.serving import standin_server
from tests.serving.kit import checkpoint, free_port, program
from tests.user import Result, released_program

pytestmark = pytest.mark.long


def mark(name):
    return f"Zq7_{name}_7qZ"


def login(name):
    return f"me:{mark(name)}"


def basic(name):
    return base64.b64encode(login(name).encode()).decode()


class Search:
    """Runs commands, and notes each marker that turns up where it isn't needed."""

    def __init__(self, user):
        self.user, self.leaks, self.failures = user, defaultdict(set), []
        self.inputs = {user.home / "rocmbuild.toml"}
        self.spied = files.fresh(user.home / "spied")
        user.env["TMPDIR"] = str(files.fresh(user.home / "tmp"))

    def look(self, place, text, needed=()):
        found = set(re.findall(r"Zq7_(\w+?)_7qZ", text))
        found |= {name for name in ("vendor", "public", "git") if basic(name) in text}
        for name in found - {*needed}:
            self.leaks[name].add(place)

    def run(self, *words, expect=0, **options):
        return self.ended(words, self.user.run(*words, expect=None, **options), expect)

    def ended(self, words, result, expect):
        self.look(f"the output of {words[0]}", result.out + result.err)
        self.look_at_files()  # The next command may replace a log.
        if result.code != expect:
            self.failures.append(f"{words[0]} ended with {result.code}: {result.err[-600:]}")
        if "--json" in words:
            try:
                json.loads(result.out)
            except ValueError:
                self.failures.append(f"{words[0]} printed invalid JSON")
        return result

    def look_at_files(self):
        for name in files.below(self.user.home):
            file = self.user.home / name
            if not (file.is_symlink() or file in self.inputs or file.parent == self.spied):
                # A service's variables have to be stored, where only the user can read them.
                is_private = file.suffix == ".env" and not file.stat().st_mode & 0o077
                text = file.read_bytes()
                if not is_private and (b"Zq7_" in text or b"bWU6WnE3" in text):
                    self.look(re.sub("[0-9a-f]{10,}", "*", name), text.decode(errors="replace"))

    def look_at_processes(self):
        """Search the command line of each program that a running command has started."""
        for command in psutil.Process().children():
            try:
                for child in command.children(recursive=True):
                    self.look(f"the command line of {child.name()}", " ".join(child.cmdline()))
            except psutil.Error:
                continue

    def spy(self, name):
        """Return Python that notes its process's command line and variables, as `name`'s."""
        places = '("/proc/self/cmdline", "/proc/self/environ")'
        note = f"json.dumps([open(place).read() for place in {places}])"
        return f"import json\nopen({str(self.spied / name)!r}, 'a').write({note} + '\\n')\n"

    def finish(self, needs):
        """`needs` has the markers that each spied program may have in its environment."""
        for file in self.spied.iterdir():
            for words, variables in map(json.loads, file.read_text().splitlines()):
                self.look(f"the command line of {file.name}", words)
                self.look(f"the environment of {file.name}", variables, needs[file.name])
        leaks = [f"{name}: {', '.join(sorted(at))}" for name, at in sorted(self.leaks.items())]
        if leaks or self.failures:
            pytest.fail("\n".join(leaks + self.failures), pytrace=False)
        assert {file.name for file in self.spied.iterdir()} == set(needs)


class Gate(BaseHTTPRequestHandler):
    """Serves a folder to those who have its secrets. Indexes sign their links anew on each page."""

    def do_GET(self):
        self.server.search.look_at_processes()
        path, _, query = unquote(self.path).partition("?")
        top, is_page = path.split("/")[1], path.endswith("/")
        name = {"rocm7.2": "vendor"}.get(top, top)
        file = self.server.folder / path[1:] / ("index.html" if is_page else "")
        if top == "echo":
            return self.answer(403, reason=f"No {self.headers['Authorization']} {self.path}")
        if top == "moved":
            return self.answer(302, Location=f"/echo/a.patch?next={mark('redirect')}")
        if is_page or top == "git":
            if self.headers["Authorization"] != f"Basic {basic(name)}":
                return self.answer(401, **{"WWW-Authenticate": 'Basic realm="gate"'})
        elif query not in self.server.valid:
            return self.answer(403)
        if not file.is_file():
            return self.answer(404)
        body = file.read_bytes()
        if is_page:
            self.server.valid.add(query := f"n={len(self.server.valid)}&{name}={mark('link')}")
            body = re.sub(rb'(href="[^"#]+\.(?:whl|gz))', rb"\1?" + query.encode(), body)
        return self.answer(200, body, **{"Content-Type": "text/html" if is_page else "text/plain"})

    do_HEAD = do_GET

    def answer(self, status, body=b"", reason=None, **headers):
        self.send_response(status, reason)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def search(user, tmp_path):
    if commit := os.environ.get("SECRETS_COMMIT"):
        user.program = released_program(commit, tmp_path)
    return Search(user)


@pytest.fixture
def gate(search, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.search, server.folder, server.valid = search, files.fresh(tmp_path / "gate"), set()
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def add_sdist(index, spy):
    """Add a package with no wheel, whose build script needs setuptools from the index."""
    members = {
        "PKG-INFO": "Metadata-Version: 2.2\nName: source-only\nVersion: 1\n",
        "setup.py": f"{spy}import setuptools\nsetuptools.setup(name='source-only', version='1')\n",
    }
    with tarfile.open(index / "source_only-1.tar.gz", "w:gz") as tar:
        for name, text in members.items():
            member = tarfile.TarInfo(f"source_only-1/{name}")
            member.size, member.mtime = len(text), 1 << 30
            tar.addfile(member, io.BytesIO(text.encode()))
    worlds.write_pages(index)


def test_building_and_installing_leak_no_secret(search, gate):
    user, host = search.user, gate.host
    (gate.folder / "rocm7.2").symlink_to(user.world / "rocm7.2")
    (gate.folder / "house").symlink_to(user.out)
    add_sdist(shutil.copytree(user.world / "public", gate.folder / "public"), search.spy("sdist"))
    source = user.folder()
    for name, file in (("setup.py", "setup.py"), ("probes", "vllm/__init__.py")):
        (source / file).write_text((source / file).read_text() + search.spy(name))
    worlds.git(worlds.repository(gate.folder / "git", source), "update-server-info")
    user.answering(50)[1].rename(files.fresh(gate.folder / "patches") / "a.patch")
    gate.valid |= {f"p={mark('patch')}", f"sv=1&sig={mark('wheelhouse')}"}
    (user.home / "bin/git").unlink()
    real = f"os.execv({shutil.which('git')!r}, sys.argv)"
    program(user.home / "bin/git", search.spy("git") + real)
    search.inputs.add(netrc := user.home / ".netrc")
    netrc.write_text(f"machine other.invalid login me password {mark('netrc')}\n")
    user.env |= {
        "ROCMBUILD_TORCH_INDEX": f"http://{login('vendor')}@{host}/rocm7.2/simple/",
        "UV_DEFAULT_INDEX": f"http://{login('public')}@{host}/public/simple/",
        "ROCMBUILD_VLLM": f"http://{login('git')}@{host}/git/.git@main",
        "ROCMBUILD_PATCH": f"http://{login('patch')}@{host}/patches/a.patch?p={mark('patch')}",
        "ROCMBUILD_TRITON_GIT": f"http://{login('triton')}@{host}/triton.git@main",
        "HTTPS_PROXY": f"http://{login('proxy')}@{host}",
        "UV_INDEX_OTHER_PASSWORD": mark("uv"),
        **{name: mark(name) for name in ("HF_TOKEN", "VLLM_API_KEY", "ROCM_TOKEN", "GITHUB_TOKEN")},
    }
    flags = ("--with=source-only", "--exclude-newer=none")

    search.run("all", "--json", *flags)
    for words in (("plan", *flags), ("builds",), ("wheelhouse",), ("logs", "resolve")):
        search.run(*words)
        search.run(*words, "--json")
    search.run("doctor", "--save=report", "--json", expect=user.run("doctor", expect=None).code)
    # Another machine has neither the cache nor the links, which have expired.
    gate.valid = {one for one in gate.valid if "link" not in one}
    house = f"http://{login('house')}@{host}/house/?sv=1&sig={mark('wheelhouse')}"
    elsewhere = ("install", house, "--work-dir=other", "--cache-dir=other-cache", "--venv=env")
    search.run(*elsewhere, "--json")
    search.run(*elsewhere[:-1], "--venv=offline", "--offline")

    odd = f"http://me:{mark('slash')}/{mark('slash')}@{host}"
    search.run("stage", "resolve", f"--torch-index={odd}/rocm7.2/simple/", expect=4)
    search.run("install", f"{odd}/echo/?any={mark('query')}", "--json", expect=4)
    search.run("stage", "source", f"--patch=http://{host}/moved/a.patch", expect=4)
    search.run("stage", "source", f"--vllm={odd}/git/.git@other", "--json", expect=4)
    search.run("all", f"--with=p @ http://{host}/p.whl?any={mark('with')}", expect=2)
    search.run("all", f"--lock=http://{login('lock')}@{host}/l?any={mark('lock')}", expect=2)
    search.run("builds", f"http://{login('stray')}@{host}", expect=2)

    network = ("proxy", "git", "slash")
    search.finish({"git": network, "sdist": (), "setup.py": (), "probes": ()})
    assert [user.answer(user.home / name) for name in ("env", "offline")] == [50, 50]


def test_the_login_in_an_added_package_s_address_is_not_recorded(search):
    user = search.user
    wheel = next((user.world / "public").glob("soundfile-*.whl")).name
    address = f"{user.server.url}/public/{wheel}".replace("://", f"://{login('with')}@")
    user.build()
    search.run("install", user.out, "--venv=env", f"--with=soundfile @ {address}")
    search.run("stage", "resolve", f"--with=soundfile @ {address}")
    search.finish({})
    assert any(user.home.glob("env/lib/*/site-packages/soundfile.py"))


# The markers that a server needs.
SERVERS = (
    *("HF_TOKEN", "VLLM_API_KEY", "hub", "proxy"),
    *("recipe", "recipe_flag", "candidate", "flag", "json", "dotted"),
)
SETTINGS = f"""
[[recipe]]
name = "mine"
model = "./m"
env = {{ MY_TOKEN = "{mark("recipe")}", MY_STORE = "redis://{login("recipe")}@store.invalid" }}
flags = {{ model-loader-extra-config = {{ password = "{mark("recipe_flag")}" }} }}

[[recipe.candidate]]
name = "cached"
group = "cache"
flags = {{ cache-url = "http://store.invalid/?any={mark("candidate")}" }}
"""
# Like vLLM, the stand-in prints its settings. It also prints them with no names beside them.
TALKS = """
open("spied-words", "a").write(json.dumps(sys.argv) + "\\n")
config = "--config" in sys.argv and open("flags.yaml").read()
print("non-default args:", sys.argv, config, *os.environ.values(), flush=True)
if sys.argv[1] == "bench":
    flags = dict(word[2:].partition("=")[::2] for word in sys.argv[3:])
    figures = "completed request_throughput median_ttft_ms p99_ttft_ms output_throughput".split()
    with open(os.path.join(flags["result-dir"], flags["result-filename"]), "w") as file:
        json.dump(dict.fromkeys(figures, 1) | {"failed": 0}, file)
    sys.exit("--fail" in sys.argv)
"""


def test_serving_and_measuring_leak_no_secret(search, monkeypatch):
    user, port = search.user, free_port()
    monkeypatch.chdir(user.home)
    weights = checkpoint("m", {"architectures": ["Model"]}) / "model.safetensors"
    search.inputs.add(weights)
    venv, vllm = standin_server.install({"cache-url": 8}), user.home / "v/bin/vllm"
    rest = vllm.read_text().partition("import json, os, sys\n")[2]
    vllm.write_text(f"#!{sys.executable}\nimport os, sys\n{search.spy('vllm')}{TALKS}{rest}")
    for name in ("systemctl", "podman"):
        program(user.home / "bin" / name, search.spy(name))
    with (user.home / "rocmbuild.toml").open("a") as settings:
        settings.write(SETTINGS)
    (user.home / "flags.yaml").write_text(f"hf-token: {mark('config')}\n")
    search.inputs |= {user.home / name for name in ("flags.yaml", "spied-words", "starts")}
    user.env |= {
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": f"https://{login('hub')}@hub.invalid",
        "HTTPS_PROXY": f"{login('proxy')}@proxy.invalid:3128",
        "TORCH_INDEX_URL": f"http://{login('vendor')}@index.invalid",
        "ROCMBUILD_VLLM": f"http://{login('git')}@git.invalid/vllm.git",
        **{name: mark(name) for name in ("HF_TOKEN", "VLLM_API_KEY", "AMD_TOKEN", "GITHUB_TOKEN")},
    }
    endpoint = f"https://{login('flag')}@traces.invalid"
    table = json.dumps({"url": f"http://h/x?token={mark('json')}", "secret": mark("json")})
    flags = ("--otlp-traces-endpoint", endpoint, "--additional-config", table)
    flags = (
        "--",
        *flags,
        f"--compilation-config.access_key={mark('dotted')}",
        "--config",
        "flags.yaml",
    )
    serve, url = ("serve", "mine", venv, f"--port={port}"), f"--url=127.0.0.1:{port}"

    search.run("serve", "--list", "--json")
    for way in ((), ("--service",)):
        search.run(*serve, *way, "--dry-run", *flags, f"--api-key={mark('key_flag')}")
        search.run(*serve, *way, "--dry-run", "--json", *flags)
    search.run(*serve, "--engine=podman", "--json", *flags, expect=7)
    search.run("tune", "mine", venv, "--only=cached", "--output-len=8", "--json", *flags)
    installed = search.run(*serve, "--service", "--json", *flags)
    assert installed.code == 0, installed.err

    # Start the service as systemd would.
    (unit,), (variables,) = (user.home.rglob(f"*.{end}") for end in ("service", "env"))
    command = re.search(r"(?m)^ExecStart=.* -m rocmbuild (.*)", unit.read_text())[1]
    words = [
        re.sub(r"\\x(..)", lambda code: chr(int(code[1], 16)), word.strip('"'))
        for word in re.findall(r'"[^"]*"|\S+', command)
    ]
    stored = re.findall(r'(?m)^(\w+)="(.*)"$', variables.read_text())
    search.look("the service's variables", " ".join(value for name, value in stored), SERVERS)
    env = dict.fromkeys(user.env) | {name: re.sub(r"\\(.)", r"\1", text) for name, text in stored}
    words.insert(1, "--verbose")
    with user.start(*words, env=env | {"HOME": str(user.home)}) as server:
        said = ""
        while "ready: " not in said and (line := server.stderr.readline()):
            said += line
        search.look("the output of the service", said)
        search.look("the command line of the service", " ".join(words))
        search.look_at_processes()
        search.run("smoke", url, "--json", "--model=other", expect=2)
        search.run("smoke", f"--url={login('url')}@127.0.0.1:{port}", expect=2)
        bench = ("bench", url, venv, "--concurrency=1", "--json", "--save=run.json")
        search.run(*bench, "--", "--header", f"X-Key={mark('header')}")
        search.run(*bench, "--", f"--header=X-Key={mark('header')}", "--fail", expect=7)
        server.terminate()
        search.ended(words, Result(server), 143)
    log = f"ValueError: {endpoint} refuses {{'api_key': ['{mark('log')}']}}\n"
    search.inputs.add(user.home / "other.log")
    (user.home / "other.log").write_text(log)
    search.run("explain", "other.log", "--json")

    search.finish({"vllm": (*SERVERS, "header"), "podman": SERVERS, "systemctl": ()})
    *_, served, measured, _ = map(json.loads, (user.home / "spied-words").read_text().splitlines())
    assert {endpoint, table, f"http://store.invalid/?any={mark('candidate')}"} < {*served}
    assert f"X-Key={mark('header')}" in measured
