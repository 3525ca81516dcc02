"""Make the real `vllm serve` fail on the emulated GPU, and have `explain` name each failure."""

import argparse
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
from msgspec import Struct

from rehearsal.places import HOME
from rehearsal.scenarios import models
from rehearsal.servers import ask, free_port, require
from rehearsal.standins import recipe_twins
from rocmbuild import files
from rocmbuild.models import recipes
from rocmbuild.process import Task
from rocmbuild.verify.prober import Prober

_RECIPE = "qwen3-235b-a22b"
_SECONDS = 900


class Mistake(Struct, frozen=True):
    """A user's mistake, and the kind of failure that `explain` has to put first."""

    kind: str
    flags: tuple[str, ...] = ()
    env: dict[str, str] = {}


MISTAKES = {
    "longer-than-the-model": Mistake("context-too-long", ("--max-model-len=99999999",)),
    "longer-than-the-cache": Mistake("gpu-memory", ("--kv-cache-memory-bytes=256K",)),
    "two-gpus": Mistake("parallel-size", ("--tensor-parallel-size=2",)),
    "two-device-lists": Mistake(
        "visible-devices", env={"HIP_VISIBLE_DEVICES": "0", "CUDA_VISIBLE_DEVICES": "1"}
    ),
    "no-such-gpu": Mistake("visible-devices", env={"HIP_VISIBLE_DEVICES": "3"}),
    "another-architecture": Mistake("wrong-arch", env={"HSA_OVERRIDE_GFX_VERSION": "11.0.0"}),
    "nvidias-attention": Mistake("attention-backend", ("--attention-backend=FLASHINFER",)),
    "fp8": Mistake("fp8-unsupported", ("--quantization=fp8",)),
    "small-step": Mistake("batch-too-small", ("--max-num-seqs=128",)),
    "unknown-model": Mistake("model-unsupported", ('--hf-overrides={"architectures":["New"]}',)),
    "other-sizes": Mistake("checkpoint-mismatch", ('--hf-overrides={"vocab_size":4096}',)),
    "no-tokenizer": Mistake("model-unreachable", ("--tokenizer=a/b",), {"HF_HUB_OFFLINE": "1"}),
    "old-flag": Mistake("removed-flag", ("--disable-log-requests",)),
}


def provoke(mistake: Mistake, command: list[str], log: Path) -> None:
    port = free_port()
    argv = [*command, "--host=127.0.0.1", f"--port={port}", *mistake.flags]
    with log.open("w") as sink:
        env = os.environ | recipe_twins.ENV | mistake.env
        server = psutil.Popen(argv, env=env, stdout=sink, stderr=subprocess.STDOUT)
    end = time.monotonic() + _SECONDS
    while server.poll() is None:
        if time.monotonic() > end or "startup complete" in log.read_text(errors="replace"):
            for member in (*server.children(recursive=True), server):
                member.kill()
            raise SystemExit(f"vLLM didn't fail: see {log}")
        time.sleep(1)
    kinds = [finding["kind"] for finding in ask("explain", log)["findings"]]
    require(kinds[:1] == [mistake.kind], f"{log.stem} is named {mistake.kind}; found: {kinds}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--mistakes", nargs="+", choices=MISTAKES, default=[*MISTAKES])
    parser.add_argument("--out", type=Path, default=HOME / "failures", help="the twin and the logs")


def run(options: argparse.Namespace) -> None:
    recipe, out, venv = recipes.load()[_RECIPE], options.out.absolute(), options.venv
    prober = Prober(Task(), venv, recipe_twins.ENV)
    twin, _ = models.make_twin(recipe, prober, files.fresh(out / "twin"))
    command = [str(venv / "bin/vllm"), "serve", twin, *models.small_flags(recipe)]
    command.append("--max-num-seqs=4")
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(provoke, MISTAKES[name], command, out / f"{name}.log")
            for name in options.mistakes
        ]
    missed = [str(one.exception()) for one in runs if one.exception()]
    require(not missed, "\n".join([f"all {len(runs)} failures are named", *missed]))
