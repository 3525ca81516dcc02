"""The real build passes, and each way of breaking it is caught by its own check."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest
from uv import find_uv_bin

from rocmbuild import files
from rocmbuild.wheels import write


def site(venv):
    return next(venv.glob("lib/*/site-packages"))


def uv_pip(venv, *words):
    subprocess.run([find_uv_bin(), "pip", *words, "--quiet", "--python", venv], check=True)


def refusal(real, venv, check, *flags):
    result = real.run("verify", "--venv", venv, "--check", check, *flags, expect=7)
    assert result.checks[check]["fix"]
    return result.checks[check]["detail"]


def test_the_good_build_passes_the_checks_that_need_no_gpu(real):
    checks = real.run("verify", "--venv", real.venv, "--skip-gpu-test=*").checks
    assert [check["status"] for check in checks.values()] == [*["ok"] * 5, "skip", "skip"]
    assert "MiniCPMV4_6ForConditionalGeneration" in checks["registry"]["detail"]
    libraries = real.run("inspect", real.wheel).json["libraries"]
    assert checks["extensions"]["detail"].startswith(f"{len(libraries)} modules load")
    assert len([lib for lib in libraries if lib["archs"] and lib["kernels"] > 50]) == 4


def test_a_wheel_for_another_target(real):
    assert "not gfx942" in refusal(real, real.venv, "wheel", "--arch", "gfx942")


def test_a_wheel_with_a_library_removed(real, clone, tmp_path):
    members = write.members_of(write.unpack(real.wheel, tmp_path / "site"))
    del members["vllm/_rocm_C.abi3.so"]
    uv_pip(
        clone,
        "install",
        "--no-deps",
        "--reinstall",
        write.pack(tmp_path / real.wheel.name, members, compress=False),
    )
    assert "vllm/_rocm_C is missing" in refusal(real, clone, "wheel")
    real.run("verify", "--venv", clone, "--check", "registry")  # The usual check is happy.


def test_a_library_that_does_not_load(real, clone):
    library = site(clone) / "vllm/_rocm_C.abi3.so"
    files.write(library, library.read_bytes().replace(b"torchCheckFail", b"torchCheckFake"))
    assert "vllm._rocm_C doesn't load" in refusal(real, clone, "extensions")


def test_a_cuda_torch(real, clone):
    version = site(clone) / "torch/version.py"  # The stand-in is made from the CUDA build.
    files.write(version, version.read_text() + "\nhip, rocm, cuda = None, None, '13.0'\n")
    assert "is not a ROCm build" in refusal(real, clone, "environment")


def test_two_tritons(real, clone):
    uv_pip(clone, "install", "--no-deps", "--reinstall", "triton===3.6.0")
    assert "triton and triton-rocm overwrite each other" in refusal(real, clone, "environment")


def test_no_amdsmi(real, clone):
    uv_pip(clone, "uninstall", "amdsmi")
    assert "amdsmi doesn't work" in refusal(real, clone, "environment")


def test_too_old_a_transformers(real, clone):
    uv_pip(clone, "install", "--no-deps", "transformers>=5.5,<5.7")
    assert "doesn't load with transformers 5." in refusal(real, clone, "model")


def test_unpatched_minicpm(real, clone, stock_source):
    name = "vllm/model_executor/models/minicpmv4_6.py"
    files.copy(stock_source / name, site(clone) / name)
    assert "1084x820 image gets 495 placeholders for 441" in refusal(real, clone, "model")


def test_inspect_streams_a_wheel_of_2_gb(real, tmp_path):
    with zipfile.ZipFile(real.wheel) as wheel:
        library = tmp_path / "big.so"
        library.write_bytes(wheel.read("vllm/_C.abi3.so"))
    os.truncate(library, 2 << 30)
    big = write.make(tmp_path, "big", "1", {"big/big.so": library}, compress=False)
    child = subprocess.Popen([shutil.which("rocmbuild"), "inspect", big], stdout=subprocess.PIPE)
    said = child.stdout.read()
    peak_kib = os.wait4(child.pid, 0)[2].ru_maxrss
    print(f"inspect's peak: {peak_kib >> 10} MiB", file=sys.stderr)
    big.unlink()
    assert b"gfx1151" in said and peak_kib < 280 << 10


@pytest.mark.parametrize("flags", [[], ["--offload-compress"]])
def test_inspect_reads_what_clang_bundles(real, tmp_path, flags):
    source = tmp_path / "two.hip"
    source.write_text("#include <hip/hip_runtime.h>\n__global__ void a() {} __global__ void b() {}")
    targets = [
        "--offload-arch=gfx1150",
        "--offload-arch=gfx942:xnack+",
        "--offload-arch=gfx942:xnack-",
    ]
    command = ["/usr/lib/llvm-22/bin/clang++", "-shared", "-fPIC", *targets, *flags, source]
    subprocess.run([*command, "-o", tmp_path / "two.so"], check=True)
    wheel = write.make(tmp_path, "two", "1", {"two.so": tmp_path / "two.so"})
    library = real.run("inspect", wheel, "--arch", "gfx1151", expect=7).json["libraries"][0]
    assert library["kernels_by_arch"] == {"gfx1150": 2, "gfx942": 2}
