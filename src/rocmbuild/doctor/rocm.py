"""Check the ROCm that a build would compile with, and what that ROCm needs from the host."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from rocmbuild.checks import Check
from rocmbuild.doctor.advice import Advice, remark
from rocmbuild.errors import HostError, ShellCommand
from rocmbuild.host import system
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.stacks import layouts
from rocmbuild.stacks.choice import StackChoice
from rocmbuild.stacks.layouts import Rocm

ASKS_FOR_LIBDRM = re.compile(
    r"^[ \t]*pkg_(?:check_modules|search_module)\s*\((?=[^)]*\bREQUIRED\b)[^)]*\blibdrm[^)]*\)",
    re.MULTILINE,
)
# The packages that talk to the driver, among those that a torch's CMake may load.
_NEAR_THE_DRIVER = ("rocm_smi", "hsa-runtime64", "hip")
_SDK_LIBRARIES = {"libatomic": "libatomic.so.1", "libquadmath": "libquadmath.so.0"}
_OR_THE_SDK = "or leave out --rocm to use AMD's pip SDK"


def checks(
    settings: Settings, choice: StackChoice, view: HostView, advice: Advice
) -> Iterator[Check]:
    problems = _stack_problems(settings, choice, view)
    if rocm := choice.rocm:
        yield from _installed(rocm, problems, view, advice)
    elif problems:
        detail = " ".join(problem.message for problem in problems)
        fix = problems[0].fix
        if choice.stack.compiler == "system":
            source = f"from a repository of ROCm {choice.stack.rocm}"
            fix = remark(advice.install_rocm(), f"{source}; {_OR_THE_SDK}")
        yield Check("rocm", "fail", detail, fix)
    else:
        yield _sdk(choice, advice)
        yield _sdk_libraries(view, advice)
    if named := os.environ.get("ROCM_PATH"):
        yield _rocm_path(named, view)


def _stack_problems(settings: Settings, choice: StackChoice, view: HostView) -> list[HostError]:
    """Return the stack's problems, without the one about a missing GPU target.

    That problem comes first in the list, and is not a fault of the machine.
    """
    if not choice.problems or settings.arch:
        return choice.problems
    detected = any(gpu.arch in choice.archs for gpu in find_gpus(view))
    return choice.problems if detected else choice.problems[1:]


def _installed(
    rocm: Rocm, problems: list[HostError], view: HostView, advice: Advice
) -> Iterator[Check]:
    if problems and not rocm.lacks:
        yield Check("rocm", "fail", problems[0].message, problems[0].fix)
    else:
        layout = "a distribution's" if rocm.layout == "distribution" else "AMD's"
        yield Check("rocm", "ok", f"ROCm {rocm.version} at {rocm.root}, in {layout} layout.")
    if rocm.lacks:
        detail = f"ROCm {rocm.version} at {rocm.root} lacks {', '.join(rocm.lacks)}."
        fix = remark(advice.complete_rocm(rocm), _OR_THE_SDK)
        yield Check("rocm-packages", "fail", detail, fix)
    else:
        count = len(layouts.CMAKE_PACKAGES)
        detail = (
            f"It has clang, device libraries, amdsmi and the {count} packages that torch needs."
        )
        yield Check("rocm-packages", "ok", detail)
    yield _libdrm(rocm, view, advice)


def _sdk(choice: StackChoice, advice: Advice) -> Check:
    using = f"Using AMD's pip SDK {choice.stack.rocm}, inside the build environment."
    notes = [one.note for one in choice.passed_over]
    if not (warnings := [note.text for note in notes if note.warning]):
        why = choice.why_sdk.text if choice.why_sdk else using
        return Check("rocm", "ok", " ".join([*(note.text for note in notes), why]))
    rocm = next((one.rocm for one in choice.passed_over if one.is_incomplete), None)
    fix = remark(advice.complete_rocm(rocm), "only to build with that ROCm") if rocm else ""
    return Check("rocm", "warn", " ".join([*warnings, using]), fix)


def _sdk_libraries(view: HostView, advice: Advice) -> Check:
    id = "sdk-libraries"
    missing = {n: file for n, file in _SDK_LIBRARIES.items() if not system.has_library(view, file)}
    if not missing:
        return Check(id, "ok", f"{' and '.join(_SDK_LIBRARIES.values())} are installed.")
    names = " and ".join(missing.values())
    if not view.complete:
        return Check(id, "skip", f"This tree doesn't show {names}.")
    detail = f"AMD's pip SDK needs {names} from the host."
    return Check(id, "fail", detail, advice.install(*missing))


def _libdrm(rocm: Rocm, view: HostView, advice: Advice) -> Check:
    configs = (
        file
        for name in _NEAR_THE_DRIVER
        for file in view.glob(rocm.lib / "cmake" / name, "*[cC]onfig.cmake")
    )
    asker = next((file for file in configs if ASKS_FOR_LIBDRM.search(view.read(file))), None)
    if asker is None:
        return Check("libdrm", "ok", "This ROCm's CMake files don't ask for libdrm.")
    folders = (
        *(rocm.lib / "rocm_sysdeps/lib", rocm.lib, "/usr/lib/x86_64-linux-gnu"),
        *("/usr/lib64", "/usr/lib", "/usr/share", "/usr/local/lib"),
    )
    present = {
        "pkg-config": view.which("pkg-config") or view.which("pkgconf"),
        "libdrm": any(view.exists(Path(folder, "pkgconfig/libdrm.pc")) for folder in folders),
    }
    if missing := [need for need, there in present.items() if not there]:
        detail = f"{asker} finds libdrm with pkg-config; missing: {', '.join(missing)}."
        return Check("libdrm", "fail", detail, advice.install(*missing))
    return Check("libdrm", "ok", f"pkg-config and libdrm are there for {asker.name}.")


def _rocm_path(named: str, view: HostView) -> Check:
    if named.startswith("/") and (rocm := layouts.read(view, Path(named))):
        return Check("rocm-path", "ok", f"ROCM_PATH={named} holds ROCm {rocm.version}.")
    real = next(iter(layouts.installed(view)), None)
    return Check(
        "rocm-path",
        "warn",
        f"ROCM_PATH={named} holds no ROCm. The build ignores it, but other tools won't.",
        ShellCommand(
            f"export ROCM_PATH={shlex.quote(str(real.root))}" if real else "unset ROCM_PATH"
        ),
    )
