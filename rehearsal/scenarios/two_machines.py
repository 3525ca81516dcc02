"""Serve one model from two network namespaces that a virtual cable joins.

The `serving` scenario starts this in a user and network namespace of its own: the first machine.
"""

import signal
import subprocess
import sys
import time
from pathlib import Path

from rehearsal import servers
from rehearsal.servers import SMALL_MODEL, ask, require

_FIRST, _SECOND = "10.99.0.1", "10.99.0.2"


def main(venv: str, out: str, *for_vllm: str) -> None:
    second = subprocess.Popen(["unshare", "--net", "sleep", "infinity"])
    try:
        while Path(f"/proc/{second.pid}/ns/net").readlink() == Path("/proc/self/ns/net").readlink():
            time.sleep(0.05)
        there = ["nsenter", f"--target={second.pid}", "--net"]
        cable = f"ip link add cable type veth peer name cable netns {second.pid}"
        subprocess.run(cable.split(), check=True)
        for prefix, address in (([], _FIRST), (there, _SECOND)):
            for words in (
                f"address add {address}/24 dev cable",
                "link set cable up",
                "link set lo up",
            ):
                subprocess.run([*prefix, "ip", *words.split()], check=True)
        _serve(there, venv, Path(out), for_vllm)
    finally:
        second.kill()


def _serve(there: list[str], venv: str, out: Path, for_vllm: tuple[str, ...]) -> None:
    def machine(address: str) -> list[str]:
        return ["env", f"VLLM_HOST_IP={address}", "GLOO_SOCKET_IFNAME=cable"]

    words = [
        SMALL_MODEL,
        "--arch=gfx1151",
        "--offline",
        f"--venv={venv}",
        f"--cache-dir={out}/cache",
    ]
    flags = [*for_vllm, "--nnodes=2", "--pipeline-parallel-size=2", f"--master-addr={_FIRST}"]
    serve = [sys.executable, "-m", "rocmbuild", "serve", *words, f"--log={out}/second.log"]
    worker = subprocess.Popen([*there, *machine(_SECOND), *serve, "--", *flags, "--node-rank=1"])
    try:
        with servers.server(words, flags, out / "first.log", machine(_FIRST)) as (_, url):
            checks = {one["id"]: one["status"] for one in ask("smoke", "--url", url)["checks"]}
            require(checks["chat"] == checks["stream"] == "ok", "two machines say Paris together")
            require("PP1" in (out / "second.log").read_text(), "the second has the second half")
            warned = "neither authenticated" in (out / "first.stderr").read_text()
            require(warned, "serve warns of the link")
            worker.send_signal(signal.SIGTERM)
            require(worker.wait(60) == 128 + signal.SIGTERM, "TERM stops the second machine")
    finally:
        worker.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
