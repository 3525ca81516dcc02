"""Check the host's compilers, headers and programs."""

import os
from collections.abc import Sequence
from pathlib import Path

from rocmbuild.checks import Check
from rocmbuild.doctor.advice import Advice, remark, shown
from rocmbuild.doctor.knowledge import known
from rocmbuild.host import toolchain
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings


def program(id: str, names: Sequence[str], why: str, view: HostView, advice: Advice) -> Check:
    """Check that one of the programs `names` is on PATH. If none is, suggest the first."""
    if found := next(filter(None, map(view.which, names)), None):
        return Check(id, "ok", f"{shown(found)}.")
    if not view.complete:
        return Check(id, "skip", f"This tree doesn't show whether {names[0]} is installed.")
    detail = f"There is no {' or '.join(names)} on PATH. {why}."
    return Check(id, "fail", detail, advice.install(names[0]))


def host_compiler(view: HostView, advice: Advice) -> Check:
    found = view.which("g++")
    major = toolchain.gxx_major(view, found) if found else None
    if not found or not major:
        return program("host-compiler", ("g++",), "It compiles vLLM's host code", view, advice)
    detail = f"{shown(found)} is version {major}"
    if major < (oldest := known().oldest_gxx):
        fix = remark(advice.install("g++"), f"g++ {oldest} or later has to come first on PATH")
        return Check("host-compiler", "fail", f"{detail}, too old for C++20.", fix)
    return Check("host-compiler", "ok", f"{detail}.")


def libstdcxx(view: HostView, advice: Advice) -> Check:
    gcc = toolchain.newest_gcc(view)
    if gcc is None:
        return Check("libstdc++", "skip", "No GCC installation was found under /usr.")
    if gcc.has_cxx_headers:
        return Check("libstdc++", "ok", f"The newest GCC, {gcc.major}, has its C++ headers.")
    return Check(
        "libstdc++",
        "fail",
        f"ROCm's clang takes the newest GCC, {gcc.folder}, which has no C++ headers"
        " ('cmath' file not found).",
        advice.install("libstdcxx", version=str(gcc.major)),
    )


def python_headers(settings: Settings, view: HostView, advice: Advice) -> Check:
    id, wanted = "python-headers", settings.python
    can_fetch = not (settings.offline or os.environ.get("UV_PYTHON_DOWNLOADS") == "never")
    if wanted.startswith("/"):
        if view.complete and not view.exists(wanted):
            fix = "Give --python an interpreter that exists, or a version such as 3.12."
            return Check(id, "fail", f"There is no Python at {wanted}.", fix)
        inside = Path(wanted, "bin/python")
        python = toolchain.python_at(view, inside if view.exists(inside) else Path(wanted))
        can_fetch = False
    elif version := toolchain.python_series(wanted):
        found = toolchain.pythons(view, version)
        python = min(found, key=lambda one: not one.has_header, default=None)
        if python is None and view.complete:
            if can_fetch:
                return Check(id, "ok", f"uv will fetch Python {wanted}, with its headers.")
            detail = f"No Python {wanted} was found, and uv may not download one."
            return Check(id, "warn", detail, f"uv python install {version}")
    else:
        python = None
    if python is None:
        return Check(id, "skip", f"The files don't show which interpreter Python {wanted} is.")
    if python.has_header:
        return Check(id, "ok", f"{shown(python.header)}.")
    return Check(
        id,
        "warn" if can_fetch else "fail",
        f"{shown(python.program)} has no {shown(python.header)}"
        + (", so the build needs a Python from uv." if can_fetch else "."),
        advice.install("python-headers", version=python.version),
    )
