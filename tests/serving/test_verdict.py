"""What serve and tune make of a build's verdict, with a stand-in for the checks on the GPU."""

from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.builds import record as records
from rocmbuild.builds.record import BuildRecord
from rocmbuild.checks import Check, verdict_of
from rocmbuild.serving import server
from tests.data.hosts.builder import CARD, GPU, KERNEL, NODES, gpu, write_host
from tests.serving.kit import alone, ask, build_of, checkpoint, free_port, program  # noqa: F401
from tests.verify import standin_gpu

OURS, STOCK = (f"0.22.0+rocm7.2.gfx1151.{word}b0123456789" for word in ("", "stock."))
QWEN, MINICPM = "Qwen3_5ForConditionalGeneration", "MiniCPMV4_6ForConditionalGeneration"
PYTHON = """
site = os.path.abspath("v/lib/python3.12/site-packages")
installed = dict(versions=dict(vllm=VERSION), triton_owners=[], vllm_info=None, vllm_folder=site)
answers = dict(installed_packages=installed, model_registry=MODELS, model_class=[])
print(json.dumps({"answer": answers[sys.argv[2]]}))
"""


@pytest.fixture(autouse=True)
def machine(alone, monkeypatch):  # noqa: F811
    write_host(Path("host"))
    standin_gpu.plug_in(monkeypatch.setattr)
    monkeypatch.setattr(standin_gpu, "runs", [])
    monkeypatch.setattr(server, "run", lambda *_: standin_gpu.runs.append("server") or -128)


def build(version=OURS, *checks, recorded=True):
    build_of(version)
    models = [QWEN, MINICPM, "MixtralForCausalLM"]
    program(Path("v/bin/python"), f"VERSION, MODELS = {version!r}, {models}{PYTHON}")
    files.write(next(Path("v").glob("lib/*/*/vllm-*")) / "RECORD", "")
    registry = Check("registry", "ok", f"ModelRegistry lists {MINICPM}")
    if recorded:
        record = BuildRecord(
            id="0123456789", date="", vllm=version, torch="", checks=(registry, *checks)
        )
        records.write_record(Path("v"), record)


def serve(*words, model="qwen3.5-4b", command="serve"):
    """Return the answer, with what was run: the checks on the GPU, and the server."""
    standin_gpu.runs.clear()
    port = ["--port", free_port()] * (command == "serve")
    answer = ask(command, model, "--venv=v", *port, *words)
    return answer | {"ran": [run.split()[0] for run in standin_gpu.runs]}


@pytest.mark.parametrize(
    "change",
    [
        {KERNEL: "6.19.0"},
        {"sys/module/amdgpu/version": "6.16.6"},
        {f"{CARD}/fw_version/mes_fw_version": "0x83"},
        {GPU: gpu(110501, more="device_id 1")},
        {},
    ],
)
def test_the_checks_run_once_for_each_gpu_driver_firmware_and_override(change, monkeypatch):
    build(OURS, Check("gpu", "skip", "this machine has no AMD GPU"))
    assert serve("--dry-run")["ran"] == []
    assert serve()["ran"] == ["gpu", "answer", "server"]
    again = serve()
    assert (again["ran"], again["checks"]["build"]["status"]) == (["server"], "ok")
    write_host(Path("host"), change)
    if not change:
        monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.5.1")
    assert [serve()["ran"] for _ in range(2)] == [["gpu", "answer", "server"], ["server"]]


def test_every_way_of_serving_refuses_a_failed_build_until_it_passes(monkeypatch):
    build()
    monkeypatch.setenv("STANDIN_GPU", "WRONG")
    first = serve()
    assert (first["code"], first["ran"]) == (7, ["gpu", "answer"])
    monkeypatch.delenv("STANDIN_GPU")
    ways = [(), ["--service"], ["--trial"], ["--dry-run"], ["--skip-gpu-test=*"]]
    for refused in (*(serve(*way) for way in ways), serve(command="tune")):
        assert (refused["code"], refused["ran"]) == (7, [])
        assert "rms_norm on gfx1151" in refused["error"]["message"]
    assert serve("--force")["ran"] == ["server"]
    write_host(Path("host"), {KERNEL: "6.19.0"})
    assert serve("--skip-gpu-test=rms_norm")["code"] == 7
    write_host(Path("host"), {KERNEL: "6.19.1"})
    assert serve()["ran"] == ["gpu", "answer", "server"]


def test_a_lack_of_memory_stops_no_server_and_is_tried_again(monkeypatch):
    build()
    monkeypatch.setenv("STANDIN_GPU", "FULL")
    first = serve()
    assert first["ran"][-1] == "server" and first["checks"]["build"]["status"] == "warn"
    monkeypatch.delenv("STANDIN_GPU")
    assert serve()["ran"] == ["gpu", "server"]


def test_tests_that_were_left_out_on_a_gpu_stay_left_out(monkeypatch):
    build()
    monkeypatch.setenv("STANDIN_GPU", "WRONG")
    assert serve("--skip-gpu-test=*")["ran"] == ["server"]
    assert serve("--skip-gpu-test=rms_norm")["ran"] == ["gpu", "answer", "server"]
    write_host(Path("host"), {KERNEL: "6.19.0"})
    assert [serve()["ran"] for _ in range(2)] == [["gpu", "answer", "server"], ["server"]]
    said = serve()["checks"]["build"]
    assert said["status"] == "warn" and "left out 1 of the" in said["detail"]


def test_a_build_that_passed_an_earlier_releases_checks_is_checked_again():
    build(OURS, Check("gpu", "ok", ""), Check("answer", "ok", ""))
    assert verdict_of(records.read_record(Path("v")).checks) == "partly-checked"
    assert serve()["ran"] == ["gpu", "answer", "server"]
    assert verdict_of(records.read_record(Path("v")).checks) == "passed"


def test_a_build_for_another_gpu_is_refused():
    build(OURS.replace("gfx1151", "gfx1150"))
    refused = serve()
    assert (refused["code"], refused["ran"]) == (3, [])
    assert "is for gfx1150, and the GPU is a gfx1151" in refused["error"]["message"]
    write_host(Path("host"), {f"{NODES}/2/properties": gpu(110500, 129)})
    assert "--arch gfx1150" in serve()["error"]["fix"]


@pytest.mark.parametrize(("version", "recorded"), [(STOCK, True), ("0.22.0+rocm722", False)])
def test_a_known_fault_refuses_only_the_models_that_it_spoils(version, recorded, monkeypatch):
    build(version, recorded=recorded)
    monkeypatch.setenv("STANDIN_GPU", "GPTQ")
    before = sorted(files.below(Path("v")))
    served = serve()
    assert served["ran"] == ["gpu", "answer", "server"] and QWEN in standin_gpu.runs[1]
    assert "gptq_gemm" in served["said"].partition("Known faults:")[2]
    refused = serve(model="qwen3.5-27b-4bit")
    assert (refused["code"], refused["ran"]) == (7, [])
    assert "gptq-zero-points" in refused["error"]["message"]
    assert sorted(files.below(Path("v"))) == before


def test_a_known_fault_fails_a_build_that_should_have_its_fix(monkeypatch):
    build(OURS.replace(".b0", ".custom.b0"))
    monkeypatch.setenv("STANDIN_GPU", "GPTQ")
    assert serve()["code"] == 7


def test_someone_elses_environment_is_checked_anew_when_its_packages_change(monkeypatch):
    build("0.22.0+rocm722", recorded=False)
    monkeypatch.setenv("STANDIN_GPU", "WRONG")
    assert [serve()["code"] for _ in range(2)] == [7, 7]
    monkeypatch.delenv("STANDIN_GPU")
    files.write(next(Path("v").glob("lib/*/*/vllm-*")) / "RECORD", "mended")
    assert serve()["ran"] == ["gpu", "answer", "server"]


def test_a_read_only_build_is_checked_only_once(monkeypatch):
    def refuse(*_):
        raise PermissionError

    build()
    monkeypatch.setattr("rocmbuild.builds.verdict.write_record", refuse)
    assert [serve()["ran"] for _ in range(2)] == [["gpu", "answer", "server"], ["server"]]


@pytest.mark.parametrize(
    ("fault", "config", "flags", "code"),
    [
        ("attention-past-the-end", {}, [], 0),
        ("attention-past-the-end", {}, ["--attention-backend", "ROCM_ATTN"], 7),
        ("video-frame-size", {"architectures": [MINICPM]}, [], 7),
        ("video-frame-size", {"architectures": [MINICPM]}, ["--language-model-only"], 0),
        ("llmm1-long-rows", {"hidden_size": 6144, "num_local_experts": 8}, [], 7),
        ("llmm1-long-rows", {"hidden_size": 4096, "num_local_experts": 8}, [], 0),
        ("llmm1-long-rows", {"hidden_size": 6144}, [], 0),
    ],
)
def test_what_a_fault_spoils_depends_on_the_model_and_the_flags(fault, config, flags, code):
    build(STOCK, Check("gpu", "warn", "", faults={fault: "test"}))
    folder = checkpoint("model", {"architectures": [QWEN]} | config)
    assert serve("--dry-run", "--", *flags, model=folder)["code"] == code


def test_tune_tries_no_candidate_that_a_known_fault_spoils():
    def tried():
        return {one["name"] for one in serve("--dry-run", command="tune")["candidates"]}

    build(STOCK)
    every = tried()
    build(STOCK, Check("gpu", "warn", "", faults={"attention-past-the-end": "test"}))
    assert every - tried() == {"rocm-attention"}
