"""Check whether this machine can serve what it would build."""

from msgspec.structs import replace

from rocmbuild.checks import Check
from rocmbuild.doctor import devices, kernel, shared_memory, tools
from rocmbuild.doctor.advice import Advice
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import Choice


def serve_checks(settings: Settings, choice: Choice, view: HostView) -> list[Check]:
    gpus = find_gpus(view)
    if not gpus:
        return [
            devices.absent(view),
            *devices.wsl(view),
            devices.override(gpus),
            devices.stack(gpus, choice),
        ]
    advice = Advice(view)
    checks = [
        devices.present(gpus),
        *devices.wsl(view),
        devices.targeted(gpus, choice, catalogue.load(settings).pins.targets),
        *devices.access(gpus, choice, view),
        kernel.kernel(gpus, view, advice),
        kernel.firmware(gpus, view, advice),
        kernel.module(gpus, view, advice),
        devices.override(gpus),
        devices.stack(gpus, choice),
    ]
    if apu := next((gpu for gpu in gpus if gpu.is_apu and gpu.arch in choice.archs), None):
        checks += shared_memory.checks(apu, gpus, view, advice)
    why = "Triton compiles its launchers with it while serving"
    headers = tools.python_headers(settings, view, advice)
    if headers.status in ("warn", "fail"):
        headers = replace(headers, detail=f"{headers.detail} Triton needs Python.h while serving.")
    return [
        *checks,
        tools.program("triton-compiler", ("gcc", "clang"), why, view, advice),
        replace(headers, id="triton-headers"),
    ]
