"""How smoke, bench and tune talk to a server that misbehaves, or that is on another machine."""

import itertools
import json
import random
from pathlib import Path

import pytest

from rocmbuild.errors import CheckError
from rocmbuild.serving import bench
from rocmbuild.serving.client import Client, NoAnswer, Refused
from rocmbuild.tuning import measurement
from rocmbuild.tuning.comparison import Baseline
from rocmbuild.tuning.results import TuningLoad
from tests.network.kit import FAR, answer
from tests.serving.kit import alone, ask, program  # noqa: F401

MODELS = b'{"data": [{"id": "m"}]}'


@pytest.mark.parametrize("command", [["smoke"], ["bench", "--venv=v"]])
def test_the_key_goes_to_another_machine_in_clear_only_if_the_user_allows_it(
    serve, monkeypatch, command
):
    server = serve(lambda *_: answer(b"{}", 401))
    program(Path("v/bin/vllm"), "")
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    assert "--key-over-http" in ask(*command, f"--url={FAR}:8000")["said"]
    ask(*command, f"--url=https://{FAR}")
    assert (server.logins("http:"), server.logins("https:")) == (set(), {"Bearer hunter2"})
    ask(*command, f"--url={FAR}:8000", "--key-over-http")
    assert server.logins("http:") == {"Bearer hunter2"}


@pytest.mark.parametrize("status", [200, 500])
@pytest.mark.parametrize("in_head", [True, False])
def test_the_timeout_is_for_the_whole_answer(serve, status, in_head):
    server = serve(
        lambda *_: server.drip(answer(b"", status, length=False)[: -3 if in_head else None])
    )
    with pytest.raises(NoAnswer, match=r"no answer in 0\.1 s"):
        Client(server.url, 0.1).model(None)


def test_a_huge_answer_is_not_read_whole(serve):
    blocks = itertools.repeat(bytes(1 << 20), 900)
    server = serve(lambda *_: itertools.chain([answer(length=False)], blocks))
    with pytest.raises(Refused, match="over 128 MiB"):
        Client(server.url, 600).model(None)
    assert len(list(blocks)) > 700


def test_a_benchmark_that_hangs_is_stopped(serve, monkeypatch):
    monkeypatch.setattr(bench, "_START_SECONDS", 0)
    program(Path("v/bin/vllm"), "import time; time.sleep(600)")
    client = Client(serve(lambda *_: answer(MODELS)).url, 60)
    model, client.timeout = client.model(None), 0.05
    with pytest.raises(NoAnswer, match="didn't finish"):
        bench.measure(Path("v").absolute(), client, model, bench.BenchLoad(1, 1, 1), 1)


def test_tune_judges_or_refuses_any_short_answer(serve):
    pick, outcomes = random.Random(0), set()

    def token():
        return {"token": pick.choice("ab"), "logprob": pick.choice([-0.1, -0.1, -0.2, -9999])}

    def reply(path, _):
        tokens = [token() for _ in range(pick.choice([0, 1, 1, 1, 2, 2, 30]))]
        choice = {"message": {"content": pick.choice(["", None])}, "logprobs": {"content": tokens}}
        count = pick.choice([*[len(tokens)] * 12, 0, 10**400])
        chat = {"choices": [choice], "usage": {"completion_tokens": count}}
        return answer(MODELS if path.endswith("models") else json.dumps(chat).encode())

    client = Client(serve(reply).url, 60)
    measured = []
    for _ in range(40):
        try:
            measured.append(measurement.measure(client, TuningLoad(8, 30, 1, 1)).answers)
        except CheckError as error:
            outcomes.add(type(error))
    assert outcomes == {CheckError, Refused} and len(measured) > 10
    faults = {Baseline(a, a).fault_in(b) is None for a in measured for b in measured}
    assert faults == {True, False}
