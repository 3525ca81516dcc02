"""Run a probe in another environment. rocmbuild itself never imports torch or vLLM."""

import json
import re
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from rocmbuild import files, shipped
from rocmbuild.errors import CheckError
from rocmbuild.process import GPU, Task, inherited
from rocmbuild.verify.faults import NO_SYMPTOM, Symptom

T = TypeVar("T")
_PROBES = Path(__file__).with_name("probes")
# The first import of torch and vLLM compiles thousands of modules, perhaps on a slow disk.
LONGEST = 600
# A GPU's run time prints a line such as "Memory access fault by GPU node-1" before it aborts.
_LAST_WORDS = re.compile(r"(?m)^(?!Fatal Python).*\b(?:fault|HSA_STATUS_ERROR\w*|bad_alloc)\b.*")
# vLLM would look for this machine's address on the network, and listen there.
ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
_QUIET = ON_LOOPBACK | {
    "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "PYTHONFAULTHANDLER": "1",
    # Without this, importing vLLM on a GPU compiles an add-on that no probe uses.
    "TVM_FFI_DISABLE_TORCH_C_DLPACK": "1",
}


class ProbeFailed(Exception):
    """The probe raised, crashed or hung. `output` is the end of what it printed."""

    def __init__(self, message: str, output: str, symptom: Symptom = NO_SYMPTOM) -> None:
        super().__init__(message)
        self.output, self.symptom = output, symptom


class Prober(Struct, frozen=True):
    task: Task
    venv: Path
    env: Mapping[str, str] = {}

    def with_env(self, env: Mapping[str, str]) -> "Prober":
        return replace(self, env={**self.env, **env})

    def collect(
        self, name: str, line: type[T], count: int, **arguments: Any
    ) -> tuple[list[T], ProbeFailed | None]:
        """Run a probe that writes `count` lines of JSON to its file `results`.

        Return the lines that it wrote, and the failure that cut it short, if one did.
        """
        failure = None
        with tempfile.NamedTemporaryFile("r") as results:
            try:
                self.ask(name, type(None), results=results.name, **arguments)
            except ProbeFailed as error:
                failure = error
            # Unlike msgspec, json reads NaN, which is just what a faulty kernel gives.
            whole = (json.loads(text) for text in results if text.endswith("\n"))
            lines = [msgspec.convert(one, line, str_keys=True) for one in whole]
        if not failure and len(lines) < count:
            failure = ProbeFailed("there was no reply", "")
        return lines, failure

    def require(self, name: str, answer: type[T], problem: str, fix: str, **arguments: Any) -> T:
        """Do as `ask` does, but report a failure as a CheckError that begins with `problem`."""
        try:
            return self.ask(name, answer, **arguments)
        except ProbeFailed as failure:
            raise CheckError(f"{problem}: {failure}.", fix, output=failure.output) from None

    def ask(
        self, name: str, answer: type[T], *, seconds: float = LONGEST, **arguments: object
    ) -> T:
        """Call the probe `name` with `arguments`. probes/run.py says how probes are named."""
        env = inherited(*GPU) | _QUIET | dict(self.env)
        # The guard keeps torch's rendezvous store on loopback.
        path = (str(shipped.guard_folder()), env.get("PYTHONPATH"))
        result = self.task.run(
            [self.venv / "bin/python", _PROBES / "run.py", name, json.dumps(arguments)],
            env=env | {"PYTHONPATH": ":".join(filter(None, path))},
            timeout=seconds,
            capture=True,
        )
        if result.timed_out:
            raise ProbeFailed(f"it hung, and was stopped after {seconds:g} s", result.tail)
        if result.code == -signal.SIGALRM:  # The probe's own limit for one of its steps.
            raise ProbeFailed("it hung, and was stopped", result.tail)
        if result.code < 0:
            said = found[0] if (found := _LAST_WORDS.search(result.tail)) else ""
            crash = f"it crashed with {signal.Signals(-result.code).name}"
            # The kernel's out-of-memory killer is what sends SIGKILL.
            symptom = Symptom("killed" if result.code == -signal.SIGKILL else "crash", said=said)
            raise ProbeFailed(f"{crash}: {said}" if said else crash, result.tail, symptom)
        reply = result.stdout.rpartition("\n")[2]
        if not reply.startswith("{"):
            last = result.tail.rpartition("\n")[2]
            message = f"it ended with code {result.code}: {last}"
            raise ProbeFailed(message, result.tail, Symptom(said=last))
        body = json.loads(reply)
        if "error" in body:
            raise ProbeFailed(body["error"], result.tail, Symptom(said=body["error"]))
        return msgspec.convert(body["answer"], answer, str_keys=True, dec_hook=files.decode_path)
