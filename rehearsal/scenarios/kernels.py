"""Run a seeded sample of vLLM's own kernel tests against our wheel, on the emulated GPU.

Further arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from uv import find_uv_bin

from rehearsal import stock
from rehearsal.places import CACHE, CHECKOUT, HOME, say
from rehearsal.servers import require
from rocmbuild import files
from rocmbuild.process import Task
from rocmbuild.verify.prober import Prober

_FEWEST = 200
# Each family's files under tests/kernels, with the tests that are taken from each.
_FAMILIES = {
    "layer norm": {"core/test_layernorm.py": "rms_norm fused_rms_norm_quant"},
    "activation": {"core/test_activation.py": "act_and_mul silu_and_mul_with_clamp activation"},
    "rotary": {"core/test_pos_encoding.py": "rotary_embedding"},
    "cache": {
        "attention/test_cache.py": "reshape_and_cache reshape_and_cache_flash concat_and_cache_mla"
    },
    "attention": {
        "attention/test_attention.py": "paged_attention",
        "attention/test_triton_unified_attention.py": "triton_unified_attn",
    },
    "top-k": {
        "moe/test_fused_topk.py": "fused_topk fused_topk_bias fused_topk_nan_inf_clamp",
        "moe/test_topk_softplus_sqrt.py": "fused_topk_softplus_sqrt",
    },
    "GGUF": {"quantization/test_gguf.py": "dequantize mmvq mmq"},
    "skinny GEMM": {
        "quantization/test_rocm_skinny_gemms.py": "rocm_llmm1_kernel rocm_wvsplitk_kernel"
    },
}
_TESTS = {
    f"test_{name}": (family, f"tests/kernels/{file}")
    for family, tests in _FAMILIES.items()
    for file, names in tests.items()
    for name in names.split()
}
# The cases that fail for a reason that docs/dev/emulator.md gives, and how each of them fails.
_EXPLAINED = {
    "test_fused_topk[dtype0-sigmoid-False-3-16-1024-56]": "Mismatched elements: 4 / 168",
}
_OUTCOMES = ("passed", "failed", "explained", "left out", "skipped")


def run_pytest(venv: Path, out: Path, for_pytest: list[str]) -> Path:
    """Return pytest's report. The tests lie apart from vLLM's source, so they import the wheel."""
    stock.unpack_source(CACHE, out / "sdist")
    (out / "sdist/tests").rename(out / "tests")
    shutil.rmtree(out / "sdist")
    python, tools = venv / "bin/python", out / "tools"
    install = [find_uv_bin(), "pip", "install", "-q", f"--python={python}", f"--target={tools}"]
    subprocess.run([*install, "pytest", "pytest-xdist", "tblib"], check=True)
    env = {"PYTHONPATH": f"{CHECKOUT}:{tools}", "GGUF_SAMPLES": str(files.fresh(out / "gguf"))}
    Prober(Task(), venv, env).ask(
        "rehearsal.probes.gguf_samples", type(None), folder=env["GGUF_SAMPLES"]
    )
    # With xdist, a fault of the GPU ends one worker and fails one case.
    options = ["-q", "-p", "rehearsal.probes.kernel_cases", "-n2", "--max-worker-restart=99"]
    options += ["--capture=sys"]  # The emulator's last words would end with the worker.
    options += ["--tb=short", "--disable-warnings", "--junit-xml=report.xml", *for_pytest]
    tests = [f"{file}::{name}" for name, (_, file) in _TESTS.items()]
    env["HF_HUB_OFFLINE"] = "1"
    subprocess.run([python, "-m", "pytest", *options, *tests], cwd=out, env=os.environ | env)
    return out / "report.xml"


def outcome(case: ElementTree.Element) -> str:
    """Return one of _OUTCOMES. A case is left out if the build omits its kernel, and says so."""
    faults = [*case.iter("failure"), *case.iter("error")]
    if not faults:
        return "passed" if case.find("skipped") is None else "skipped"
    message, sign = faults[0].get("message", ""), _EXPLAINED.get(case.get("name", ""))
    if sign and sign in message:
        return "explained"
    return "left out" if "--all-kernels" in message else "failed"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This scenario has no flags of its own."""


def run(options: argparse.Namespace) -> None:
    report = run_pytest(options.venv, files.fresh(HOME / "kernel-tests"), options.more)
    counts = {family: Counter[str]() for family in _FAMILIES}
    for case in ElementTree.parse(report).iter("testcase"):
        name = case.get("name", "").partition("[")[0]
        if name not in _TESTS:
            raise SystemExit(f"pytest couldn't collect {name}.")
        counts[_TESTS[name][0]][outcome(case)] += 1
    total = sum(counts.values(), Counter[str]())
    for family, count in (counts | {"all": total}).items():
        say(f"{family:<12}" + ", ".join(f"{count[name]:>4} {name}" for name in _OUTCOMES))
    require(not total["failed"], "every failure is explained, or is of a kernel that was left out")
    require(all(count["passed"] for count in counts.values()), "cases of every family pass")
    require(total["passed"] >= _FEWEST, f"at least {_FEWEST} cases pass")
