"""On the emulated GPU, `gpu` and `answer` catch damaged kernels and each of stock vLLM's faults.

The rehearsal's own build has just passed both checks with our patches.
"""

import json
import re
import struct

import pytest

from rehearsal import stock
from rehearsal.places import CACHE
from rehearsal.scenarios import faults
from rocmbuild import files
from rocmbuild.builds.environment import RECORD
from rocmbuild.verify import gpu
from tests.slow.test_checks import site

pytestmark = pytest.mark.usefixtures("emulated_gpu")
STOCK_MODULES = (
    "vllm/multimodal/parse.py",
    "vllm/model_executor/kernels/linear/mixed_precision/triton_w4a16.py",
    "vllm/v1/attention/ops/chunked_prefill_paged_decode.py",
    "vllm/model_executor/layers/rotary_embedding/mrope.py",
)
STOCK_MODULES_OF_0_27 = (
    "vllm/model_executor/kernels/linear/mixed_precision/rdna_hybrid_w4a16.py",
    "vllm/model_executor/layers/quantization/awq_triton.py",
    "vllm/model_executor/models/minicpmv4_6.py",
)
ANOTHER_GPU_FIRST = """
import amdsmi
real = amdsmi.amdsmi_get_gpu_asic_info
amdsmi.amdsmi_get_gpu_asic_info = lambda gpu: real(gpu) | {"target_graphics_version": "gfx1201"}
"""


def verify(real, venv, *only, expect):
    """Run the named tests of the gpu check, and the answer check if it is named."""
    skipped = ",".join({*gpu.TESTS, "answer"} - set(only))
    chosen = ["--check=gpu", "--check=answer", f"--skip-gpu-test={skipped}"]
    return real.run("verify", "--venv", venv, *chosen, expect=expect).checks


def call_it_stock(venv):
    """Change the build's record to say that the user asked for --stock."""
    record = json.loads((venv / RECORD).read_text())
    record["settings"]["stock"] = True
    files.write_json(venv / RECORD, record)


def replace_in(library, old, new):
    content = library.read_bytes()
    assert old in content
    files.write(library, content.replace(old, new))


def iq3s_table(tree):
    header = (tree / "csrc/quantization/gguf/ggml-common.h").read_text()
    numbers = re.findall(r"0x\w+", re.search(r"iq3xs_grid\[512\] = \{(.*?)\}", header, re.S)[1])
    return struct.pack("<512I", *(int(number, 16) for number in numbers))


def test_each_of_stock_vllms_faults_fails_and_is_tolerated_in_a_stock_build(
    real, clone, stock_source
):
    for name in STOCK_MODULES:
        files.copy(stock_source / name, site(clone) / name)
    library = site(clone) / "vllm/_C_stable_libtorch.abi3.so"
    replace_in(library, iq3s_table(real.source), iq3s_table(stock_source))
    faulty = ("hybrid_attention", "gptq_gemm", "gguf_dequantize", "multimodal_rotary")
    checks = verify(real, clone, *faulty, "answer", expect=7)
    assert checks["gpu"]["status"] == checks["answer"]["status"] == "fail"
    rotary, attention, gptq, gguf = checks["gpu"]["detail"].split("; ")
    assert "fault in _triton_mrope_forward" in rotary and "out of bounds" in rotary
    assert "decoding" in attention and "as nan" in attention
    assert "qzeros shape mismatch" in gptq and "IQ3_S" in gguf
    assert re.findall(r"given (\w+)", checks["answer"]["detail"]) == ["video"]
    assert "video-frame-size" in checks["answer"]["fix"], checks["answer"]
    refused = real.run("serve", "minicpm-v-4.6", "--dry-run", "--venv", clone, expect=7)
    assert refused.checks["build"]["status"] == "fail"

    call_it_stock(clone)
    check = verify(real, clone, "gguf_dequantize", expect=0)["gpu"]
    assert (check["status"], list(check["faults"])) == ("warn", ["gguf-iq3s-table"])


def test_each_of_stock_vllm_0_27s_faults_fails_and_is_tolerated_in_a_stock_build(
    real, clone, tmp_path
):
    if real.version != "0.27.1":
        pytest.skip("this needs scripts/rehearse --vllm 0.27.1")
    stock.unpack_source(CACHE, tmp_path / "vllm", real.version)
    for name in STOCK_MODULES_OF_0_27:
        files.copy(tmp_path / "vllm" / name, site(clone) / name)
    faulty = ("gptq_gemm", "awq_gemm", "answer")
    checks = verify(real, clone, *faulty, expect=7)
    gptq, awq = checks["gpu"]["detail"].split("; ")
    assert "Zero points dtype must" in gptq and "out_dtype=bfloat16 is unsupported" in awq
    assert "no module or parameter named 'k_proj'" in checks["answer"]["detail"]

    call_it_stock(clone)
    checks = verify(real, clone, *faulty, expect=0)
    assert checks["gpu"]["status"] == checks["answer"]["status"] == "warn"


def test_stock_vllms_products_are_wrong_for_long_rows_and_partial_tiles(real, clone, tmp_path):
    stock.unpack_source(CACHE, tmp_path / "vllm", real.version)
    files.copy(tmp_path / "vllm/vllm/_custom_ops.py", site(clone) / "vllm/_custom_ops.py")
    detail = verify(real, clone, "long_row_gemm", "gguf_partial_tile", expect=7)["gpu"]["detail"]
    assert real.version != "0.22.0" or re.search(r"Q8_0: .* as nan", detail)
    assert re.findall(r"(\d+) inputs: \d+ of 8 numbers are wrong", detail) == ["6144"]


def test_amdsmi_finds_no_gpu_unless_it_is_loaded_before_torch(real, clone):
    files.write(site(clone) / "rocmbuild_amdsmi.py", "")
    detail = verify(real, clone, "rms_norm", expect=7)["gpu"]["detail"]
    assert "1 GPUs before torch is imported and 0 after" in detail


def test_a_kernel_with_a_wrong_constant_fails_its_own_test(real, clone):
    """exp(x) is computed as 2 to the power of x times log2(e). SiLU gets that factor halved."""
    for library in site(clone).glob("vllm/_C*.so"):
        replace_in(library, struct.pack("<f", -1.44269502), struct.pack("<f", -0.72134751))
    checks = verify(real, clone, "silu_and_mul", "rms_norm", expect=7)
    assert set(re.findall(r"(\w+) on gfx", checks["gpu"]["detail"])) == {"silu_and_mul"}


def test_a_state_that_leaks_from_one_request_into_the_next_fails_the_answer_check(real):
    """This is one of the faults of scripts/rehearse faults."""
    (fault,) = (one for one in faults.load() if one.name == "state-of-the-last-request")
    if real.version != fault.vllm:
        pytest.skip(f"this fault is written for {fault.vllm}")
    with faults.planted(fault, real.venv, real.work) as venv:
        detail = verify(real, venv, "answer", expect=7)["answer"]["detail"]
    assert "log-probabilities differ from transformers'" in detail


def test_the_architecture_of_another_gpu_fails(real, clone):
    files.write(site(clone) / "sitecustomize.py", ANOTHER_GPU_FIRST)
    detail = verify(real, clone, "rms_norm", expect=7)["gpu"]["detail"]
    assert "takes its architecture from another GPU, a gfx1201" in detail
