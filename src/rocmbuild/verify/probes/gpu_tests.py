"""Run tests of kernels on the GPU, one after another. The caller compares their numbers.

A test is a function in one of the gpu_* modules. For each case it yields a label, the GPU's result,
and the result that the CPU computed in float32.
"""

import importlib
import json
import signal
import traceback
from pathlib import Path
from typing import Any

import torch
import twin_engine


def probe(tests: list[tuple[str, str]], device: int, results: str, seconds_each: int) -> None:
    """Append a line to the file `results` after each test, so that a crash loses no earlier one."""
    torch.cuda.set_device(device)
    importlib.import_module("vllm._custom_ops")  # The first import is no part of a test's time.
    twin_engine.stop_tuning()
    for module, name in tests:
        torch.manual_seed(0)
        print(f"# {name}", flush=True)
        signal.alarm(seconds_each)  # This ends the process even if it is stuck inside the driver.
        try:
            cases = getattr(importlib.import_module(module), name)()
            result: dict[str, object] = {"cases": [_case(*case) for case in cases]}
        except Exception as error:
            traceback.print_exc()
            # An error of Triton's compiler starts with the kernel's source, and not its cause.
            cause = getattr(error, "error_message", None) or error
            first_line = str(cause).strip().partition("\n")[0]
            result = {"error": f"{type(error).__name__}: {first_line}"}
        with Path(results).open("a") as file:
            print(json.dumps(result), file=file)


def _case(label: object, got: Any, expected: Any) -> dict[str, object]:
    return {
        "label": str(label).replace("torch.", ""),
        "got": got.cpu().float().flatten().tolist(),
        "expected": expected.float().flatten().tolist(),
    }
