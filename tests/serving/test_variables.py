"""The variables that serve sets, and those of the user's that reach the server."""

import re

import pytest

from rocmbuild.diagnose import signatures
from tests.serving.kit import alone, build_of, dry  # noqa: F401
from tests.user import CHECKOUT

# Advice about these is for a build, or for a program other than the server.
NOT_FOR_THE_SERVER = re.compile(r"CMAKE_.*|MAX_JOBS|ROCMBUILD_.*|OPENAI_.*|DATA_DIR")
PAGES = ("serve", "deploy", "when-it-fails", "reference/recipes", "reference/checks")


def test_each_variable_that_explain_or_the_docs_advise_reaches_the_server(monkeypatch):
    texts = [one.fix for one in signatures.load()]
    texts += [(CHECKOUT / f"docs/{page}.md").read_text() for page in PAGES]
    advised = set(re.findall(r"\b([A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+) ?=", " ".join(texts)))
    assert "FLASH_ATTENTION_TRITON_AMD_ENABLE" in advised
    names = {name for name in advised if not NOT_FOR_THE_SERVER.fullmatch(name)} - {"VLLM_API_KEY"}
    names |= {"GPU_MAX_HW_QUEUES", "ROCPROFILER_LOG_LEVEL", "HIPBLASLT_TUNING_OVERRIDE_FILE"}
    for name in (*names, "PYTHONPATH", "AWS_REGION"):
        monkeypatch.setenv(name, "7")
    for place in ((), ("--container",)):
        answer = dry("qwen3.5-9b", *place)
        given = answer["env"].keys() | {word.partition("=")[0] for word in answer["argv"]}
        assert not names - given and "AWS_REGION" not in given
    env = dry("qwen3.5-9b", "--", "--nnodes=2")["env"]  # One machine keeps its sockets on loopback.
    assert {env[name] for name in names} == {"7"} and "7" not in env["PYTHONPATH"].split(":")


@pytest.mark.parametrize(
    ("vllm", "torch", "interposition"),
    [
        ("0.22.0", "2.11.0+rocm7.2", None),
        ("0.31.0", "2.13.0.dev20260601+rocm7.2", "0"),
        ("0.36.0", "2.14.0+rocm10.1.0", "0"),
    ],
)
def test_the_defaults_against_stalls_and_a_needless_compile(vllm, torch, interposition):
    venv = build_of(vllm, torch, knows=["Qwen3_5ForConditionalGeneration"])
    for arch in ("gfx1150", "gfx1151", "gfx1201"):
        env = dry("qwen3.5-4b", venv, arch=arch)["env"]
        assert env["GPU_PINNED_MIN_XFER_SIZE"] == "4194304"
        assert env["TVM_FFI_DISABLE_TORCH_C_DLPACK"] == "1"
        assert env.get("ROCPROFILER_QUEUE_INTERPOSITION") == interposition
