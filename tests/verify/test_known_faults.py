"""The catalogue of known faults, and how a check's problems become its status."""

from fnmatch import filter as matching

import pytest

from rocmbuild.settings import Settings
from rocmbuild.sources import patches
from rocmbuild.stacks import catalogue
from rocmbuild.verify import answer, faults, gpu
from rocmbuild.verify.checked_environment import Findings

GPTQ = ("gptq_gemm", "gptq_gemm on gfx1151: AssertionError: qzeros shape mismatch")
WRONG = ("rms_norm", "rms_norm on gfx1151: float16: 1 of 2 numbers are wrong, as 3 for 2")
NO_MEMORY = ("graph", "graph on gfx1151: OutOfMemoryError: HIP out of memory.")


def judged(*problems, tolerated=("gptq-zero-points",)):
    findings = Findings("gpu", tolerated)
    for test, text in problems:
        findings.add_problem(test, text, "", faults.Symptom(said=text))
    return findings.check("all is well")


def test_a_patch_fixes_each_fault_in_every_release_that_has_it():
    built_in = {patch.name: patch for patch in patches.built_in()}
    for version in catalogue.load_catalogue(Settings()).releases:
        for fault in map(faults.load().get, faults.of_release(version)):
            assert any(built_in[name].fits(version) for name in fault.patches), (fault, version)


def test_each_fault_shows_in_a_test_that_exists():
    for fault in faults.load().values():
        assert all(matching([*gpu.TESTS, *answer.load_twins()], tests) for tests in fault.shows), (
            fault
        )


def test_only_a_tolerated_fault_is_listed_as_one():
    check = judged(GPTQ)
    assert (check.status, check.faults, check.failed) == ("warn", {"gptq-zero-points": GPTQ[0]}, ())
    check = judged(GPTQ, tolerated=("awq-bfloat16",))
    assert (check.status, check.faults, check.failed) == ("fail", {}, ("gptq_gemm",))
    assert "0006-gptq-zero-points.patch" in check.fix


def test_a_known_faults_text_from_another_test_fails():
    assert judged(("awq_gemm", GPTQ[1])).status == "fail"


@pytest.mark.parametrize("other", [GPTQ, NO_MEMORY])
def test_nothing_hides_a_wrong_number(other):
    check = judged(other, WRONG)
    assert (check.status, check.failed) == ("fail", ("rms_norm",))


@pytest.mark.parametrize(
    "text",
    [
        "ImportError: libgomp.so.1: cannot allocate memory in static TLS block",
        "OutOfResources: out of resource: shared memory, Required: 65792",
        "OutOfMemoryError: HIP out of memory. Tried to allocate 256.00 GiB.",
        "it crashed with SIGABRT: Memory access fault by GPU node-1",
    ],
)
def test_other_talk_of_memory_fails(text):
    assert judged(("graph", text)).status == "fail"


def test_the_wording_of_a_problem_decides_nothing():
    findings = Findings("model", faults.of_release("0.22.0"))
    size = faults.Symptom("placeholders", "1084x820")
    findings.add_problem("MiniCPMV4_6ForConditionalGeneration", "any words", "", size)
    assert findings.check("").faults.keys() == {"minicpmv-image-size"}
    findings.add_problem("gptq_gemm", f"{GPTQ[1]} {NO_MEMORY[1]}", "", faults.Symptom())
    assert findings.check("").failed == ("gptq_gemm",)
