"""Check whether this machine can build. Every `all` runs this, so it only reads a few files."""

from rocmbuild.checks import Check
from rocmbuild.doctor import machine, rocm, tools
from rocmbuild.doctor.advice import Advice
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.stacks.choice import Choice


def build_checks(
    settings: Settings, choice: Choice, view: HostView, largest_gib: float = 0
) -> list[Check]:
    """`largest_gib` is the memory that the compiler takes for vLLM's largest source."""
    advice = Advice(view)
    return [
        machine.platform(view),
        *rocm.checks(settings, choice, view, advice),
        tools.host_compiler(view, advice),
        tools.libstdcxx(view, advice),
        tools.program("git", ("git",), "Patches are applied with it", view, advice),
        tools.python_headers(settings, view, advice),
        machine.memory(settings, view, largest_gib),
    ]
