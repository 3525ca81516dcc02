"""A stand-in for the two checks on the GPU, whose problems a test chooses.

A problem comes about if its word is in vLLM's `__init__.py` or in the variable STANDIN_GPU. Run as
a script, this file is rocmbuild on a machine with such a GPU, where the tiny vLLM has the known
faults of 0.22.0.
"""

import os

from rocmbuild.checks import Check
from rocmbuild.verify import answer, faults, gpu

PROBLEMS = {
    "WRONG": ("rms_norm", "float16: 1 of 2 numbers are wrong, as 3 for 2"),
    "GPTQ": ("gptq_gemm", "AssertionError: qzeros shape mismatch"),
    "AWQ": ("awq_gemm", "CompilationError: out_dtype=bfloat16 is unsupported"),
    "FULL": ("rms_norm", "OutOfMemoryError: HIP out of memory."),
}
runs = []


def check_gpu(prober, _devices, findings, *, skip, **_) -> Check:
    runs.append("gpu")
    sources = prober.venv.glob("lib/*/site-packages/vllm/__init__.py")
    words = os.environ.get("STANDIN_GPU", "") + "".join(file.read_text() for file in sources)
    for word, (test, text) in PROBLEMS.items():
        if word in words and test not in skip:
            findings.add_problem(test, f"{test} on gfx1151: {text}", "", faults.Symptom(said=text))
    return findings.check("the stand-in's kernels match")


def check_answer(_prober, _devices, findings, models, **_) -> Check:
    runs.append(f"answer {' '.join(models)}")
    return findings.check("the stand-in's twin answers")


def plug_in(assign) -> None:
    assign(gpu, "find_gpus_to_check", lambda *_: [])
    assign(gpu, "check_gpu", check_gpu)
    assign(answer, "check_answer", check_answer)


if __name__ == "__main__":
    from rocmbuild.cli import main

    plug_in(setattr)
    gpu.obstacle = lambda *_: None
    known = faults.of_release("0.22.0")
    faults.of_release = lambda _: known
    main()
