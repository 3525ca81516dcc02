"""Start a real vLLM server with `serve`, use it with `smoke` and `bench`, and stop it."""

import argparse
import json
import os
import secrets
import signal
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
from huggingface_hub import snapshot_download
from uv import find_uv_bin

from rehearsal import servers
from rehearsal.machine import pythons
from rehearsal.places import CHECKOUT, HOME, say
from rehearsal.servers import ask, require
from rocmbuild import files
from rocmbuild.models import hub
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue

_ON_CPU = (
    *("--enforce-eager", "--dtype=float32", "--kv-cache-memory-bytes=1G"),
    "--max-num-batched-tokens=256",  # The start runs one batch of this size.
)


def environment(venv: Path, root_python: str | None) -> None:
    """The default release's published wheel, with cpu_platform.py as its platform."""
    uv, release = find_uv_bin(), catalogue.load_catalogue(Settings()).releases[Settings().vllm]
    if not (venv / "bin/vllm").exists():
        say(f"installing vLLM {release.version} in {venv}")
        python = pythons.choose(root_python).path
        subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", python, venv], check=True)
        wanted = [f"--exclude-newer={release.exclude_newer}", f"vllm=={release.version}"]
        subprocess.run([uv, "pip", "install", "-q", "--python", venv, *wanted], check=True)
    site = next(venv.glob("lib/python*/site-packages"))
    files.copy(CHECKOUT / "rehearsal/standins/cpu_platform.py", site / "cpu_platform.py")
    # The entry point is loaded while vllm.platforms is still being imported, so it is apart.
    files.write(site / "serving_entry.py", "def platform(): return 'cpu_platform.TorchPlatform'\n")
    info = site / "cpu_platform-0.dist-info"
    files.write(info / "METADATA", "Metadata-Version: 2.1\nName: cpu-platform\nVersion: 0\n")
    entry = "[vllm.platform_plugins]\ntorch = serving_entry:platform\n"
    files.write(info / "entry_points.txt", entry)


def server(venv: Path, log: Path) -> AbstractContextManager[tuple[subprocess.Popen[bytes], str]]:
    places = [f"--venv={venv}", f"--cache-dir={log.parent / 'cache'}"]
    return servers.server([servers.SMALL_MODEL, "--arch=gfx1151", *places], _ON_CPU, log)


def use_and_stop(venv: Path, out: Path) -> None:
    log = out / "server.log"
    with server(venv, log) as (child, url):
        found = {check["id"]: check for check in ask("smoke", "--url", url)["checks"]}
        verdicts = [check["status"] for check in found.values()]
        require(
            verdicts == ["ok"] * 3 + ["skip"] * 3 + ["ok", "skip"],
            "smoke passes, and skips what the model lacks",
        )
        require(not ask("smoke", "--url", url, VLLM_API_KEY="")["ok"], "it fails without the key")

        load = ("--concurrency=1,2,4", "--input-len=32", "--output-len=8", "--prompts=4")
        saved = (out / "first.json", out / "second.json")
        for file in saved:
            runs = ask("bench", "--url", url, "--venv", venv, *load, "--save", file)["runs"]
            require([run["completed"] for run in runs] == [4] * 3, "bench completes every request")
        changes = ask("bench", "--compare", *saved, "--plot", out / "bench.svg")["changes"]
        require(len(changes) == 3, "bench compares the two runs")

        family = psutil.Process(child.pid).children(recursive=True)
        shown = [word for member in family for word in member.cmdline()]
        child.send_signal(signal.SIGINT)
        shown += [child.communicate()[0].decode(), log.read_text()]
        require(child.returncode == 128 + signal.SIGINT, "Ctrl-C ends serve with 130")
        require("Application shutdown complete" in log.read_text(), "vLLM shut itself down")
        require(not psutil.wait_procs(family, timeout=5)[1], "no process is left")
        require(os.environ["VLLM_API_KEY"] not in "".join(shown), "the key shows nowhere")


def kill_engine(venv: Path, out: Path) -> None:
    with server(venv, out / "killed.log") as (child, _):
        family = psutil.Process(child.pid).children(recursive=True)
        next(member for member in family if "EngineCore" in " ".join(member.cmdline())).kill()
        error = json.loads(child.communicate(timeout=120)[0])["error"]
        say(f"serve said: {error['message']} {error['excerpt']}")
        require(child.returncode == 7, "serve fails when the engine dies")


def two_machines(venv: Path, out: Path) -> None:
    snapshot_download(servers.SMALL_MODEL, allow_patterns=[*hub.SMALL_FILES, "model.safetensors"])
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        sys.executable,
        "-m",
        "rehearsal.scenarios.two_machines",
    ]
    require(not subprocess.call([*alone, venv, out, *_ON_CPU]), "one model runs on two machines")


_PARTS = {"use": use_and_stop, "kill": kill_engine, "two-machines": two_machines}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--venv",
        type=Path,
        default=HOME / "serving/venv",
        help="where to install vLLM (9 GB) and the stand-in kernels",
    )
    parser.add_argument("--out", type=Path, default=HOME / "serving/out", help="logs and results")
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=[*_PARTS])
    pythons.add_argument(parser)


def run(options: argparse.Namespace) -> None:
    venv, out = options.venv.absolute(), options.out.absolute()
    os.environ.setdefault("UV_CACHE_DIR", str(HOME / "uv"))
    os.environ["VLLM_API_KEY"] = secrets.token_hex()
    os.environ["ROCMBUILD_SKIP_GPU_TEST"] = "*"  # This vLLM runs on the CPU, even beside a GPU.
    out.mkdir(parents=True, exist_ok=True)
    environment(venv, options.root_python)
    for name in options.parts:
        _PARTS[name](venv, out)
    say(f"all passed; the logs and the plot are in {out}")
