"""How the results of several runs of the checks combine into a build's verdict."""

import random

import pytest

from rocmbuild import checks
from rocmbuild.checks import Check, known_faults, passed, verdict_of
from rocmbuild.verify import faults

TESTS = ("a", "b", "c")
MINICPM = "MiniCPMV4_6ForConditionalGeneration"


def after(*runs):
    stored = ()
    for run in runs:
        stored = checks.updated_checks(stored, run if isinstance(run, list) else [run])
    return stored


def test_a_build_is_failed_as_long_as_a_failed_test_has_not_passed_since():
    chance = random.Random(0)
    for _ in range(500):
        stored, wrong = (), set()
        for _ in range(6):
            skipped = tuple(test for test in TESTS if chance.random() < 0.3)
            ran = [test for test in TESTS if test not in skipped]
            failed = tuple(test for test in ran if chance.random() < 0.2)
            status = "fail" if failed else "ok" if ran and chance.random() < 0.8 else "skip"
            hosts = () if status == "skip" else (chance.choice("xy"),)
            found = Check("gpu", status, "", failed=failed, skipped=skipped, hosts=hosts)
            stored = checks.updated_checks(stored, [found])
            wrong = wrong - set(ran) if status == "ok" else wrong | set(failed)
            assert passed(stored) == (not wrong)
            assert set(hosts) <= set(stored[0].hosts)


def test_a_pass_counts_for_each_gpu_until_a_failure():
    def on(host, status="ok"):
        return Check("gpu", status, "", hosts=(host,))

    assert after(on("x"), on("y"), Check("gpu", "skip", ""))[0].hosts == ("x", "y")
    assert after(on("x"), on("y", "fail"), on("z"))[0].hosts == ("z",)


def test_a_wrong_answer_with_graphs_is_not_cleared_by_a_right_one_without():
    wrong = Check("answer", "fail", "", failed=("Own",), models=("Own",))
    assert not passed(after(wrong, Check("answer", "ok", "", models=("Own",), skipped=("graph",))))
    assert passed(after(wrong, Check("answer", "ok", "", models=("Own",))))


def test_a_known_fault_stands_until_its_test_passes():
    found = Check("gpu", "warn", "", faults={"fault": "a"})
    without = Check("gpu", "ok", "", skipped=("a",))
    stored = after(found, without, without, Check("gpu", "skip", ""))
    assert (verdict_of(stored), stored[0].status) == ("known-faults", "warn")
    assert verdict_of(checks.updated_checks(stored, [Check("gpu", "ok", "")])) == "passed"


def test_only_a_full_run_of_todays_checks_gives_passed():
    full = [Check("gpu", "ok", "", hosts=("x",)), Check("answer", "ok", "", models=("Own",))]
    some = Check("gpu", "ok", "", skipped=("a",), hosts=("x",))
    old = checks.migrated_checks(
        [Check("gpu", "ok", ""), Check("answer", "ok", "")], without_fixes=False
    )
    for runs in ([full[1], some], [*old], [*old, Check("gpu", "skip", "")], [*old, full[0]]):
        stored = checks.migrated_checks(after(*runs), without_fixes=False)
        assert verdict_of(stored) == "partly-checked"
        assert verdict_of(checks.updated_checks(stored, full)) == "passed"
    assert verdict_of(after(full, some)) == "passed"


def test_a_model_that_a_build_was_not_made_for_counts_only_if_it_answers_wrongly():
    own = [Check(name, "ok", "", models=("Own",)) for name in ("registry", "answer")]
    assert after(own, Check("registry", "fail", "", models=("Typo",))) == tuple(own)
    wrong = Check("answer", "fail", "", failed=("Other",), models=("Other",))
    stored = after(own, wrong, own)
    assert not passed(stored) and checks.models_of(stored) == ("Own", "Other")


@pytest.mark.parametrize(
    ("name", "detail", "test", "fault"),
    [
        ("model", "a 1084x820 image gets 495 placeholders for 441 embeddings", MINICPM, "minicpmv"),
        ("gpu", "long_row_gemm on gfx1151: 6144 inputs: 8 of 8 numbers", "long_row_gemm", "llmm1"),
        ("answer", f"a twin of {MINICPM} on gfx1151, given video: vLLM's prompt", MINICPM, "video"),
    ],
)
def test_an_earlier_releases_warning_of_wrong_numbers_is_a_failure(name, detail, test, fault):
    stored = [Check(name, "warn", detail), Check("extensions", "warn", "two HIP run times")]
    strict = checks.migrated_checks(stored, without_fixes=False)
    assert (strict[0].status, strict[0].failed, strict[1]) == ("fail", (test,), stored[1])
    (known,) = known_faults(lenient := checks.migrated_checks(stored, without_fixes=True))
    assert known.startswith(fault) and known in faults.load()
    assert checks.migrated_checks(lenient, without_fixes=True) == lenient
