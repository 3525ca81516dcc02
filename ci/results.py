#!/usr/bin/env python3
"""Read the JSON that the jobs leave. Needs nothing but Python, so that any runner can run it."""

import argparse
import json
import os
import re
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Result = dict[str, Any]
_NO_RESULT = {"error": {"message": "It left no result: see the job's log."}}


def read(file: Path) -> Result:
    try:
        result = json.loads(file.read_bytes())
    except (OSError, ValueError):
        return _NO_RESULT
    return result if isinstance(result, dict) else _NO_RESULT


def row(texts: Iterable[str]) -> str:
    """Messages quote compilers and users, so nothing in them may count as Markdown or HTML."""
    plain = (re.sub(r"[\\`*_~\[\]<>|&$]", r"\\\g<0>", " ".join(text.split())) for text in texts)
    return f"| {' | '.join(plain)} |"


def table(results: dict[str, Result]) -> str:
    lines = [row(["Job", "Result", "Minutes", "Proven", "Not proven", "Wheel or error"])]
    lines.append(row(["---"] * 6))
    for name, result in results.items():
        proven: list[str] = []
        unproven: list[str] = []
        error = result.get("error") or {}
        for check in result.get("checks", ()):
            label = check["id"] + ("" if check["status"] == "ok" else f" ({check['status']})")
            (proven if check["status"] == "ok" else unproven).append(label)
        failed = f"failed in {error['stage']}" if error.get("stage") else "failed"
        seconds = sum(stage["seconds"] for stage in result.get("stages", ()))
        texts = [
            name,
            "ok" if result.get("ok") else failed,
            f"{seconds / 60:.1f}" if "stages" in result else "",
            ", ".join(proven),
            ", ".join(unproven),
            error.get("message") or Path(result.get("wheel") or "").name,
        ]
        lines.append(row(texts))
    return "\n".join(lines)


def requiring_gpu(result: Result) -> Result:
    """Require that kernels ran: `install` also passes if it had to skip the GPU's checks."""
    gpu = next((check for check in result.get("checks", ()) if check["id"] == "gpu"), None)
    if not result.get("ok") or (gpu and gpu["status"] == "ok"):
        return result
    return result | {
        "ok": False,
        "error": {"message": gpu["detail"] if gpu else "The gpu check didn't run."},
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["table", "gpu-table", "failure-log"])
    parser.add_argument("folder", type=Path, help="dist/cells, or for failure-log one cell in it")
    options = parser.parse_args()
    folder: Path = options.folder
    if options.action == "failure-log":
        if log := (read(folder / "result.json").get("error") or {}).get("log"):
            shutil.copyfile(log, folder / "failure.log")
        return 0
    if options.action == "gpu-table":
        results = {f.parent.name: requiring_gpu(read(f)) for f in sorted(folder.glob("*/gpu.json"))}
    else:
        # A job whose runner died uploads nothing, and is known only from the matrix.
        planned = [cell["name"] for cell in json.loads(os.environ.get("PLANNED_CELLS") or "[]")]
        found = sorted(file.parent.name for file in folder.glob("*/result.json"))
        results = {name: read(folder / name / "result.json") for name in (*planned, *found)}
    if not results:
        parser.error(f"{folder} has no results")
    print(table(results))
    return int(not all(result.get("ok") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
