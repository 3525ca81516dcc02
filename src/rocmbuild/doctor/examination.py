"""Run all the checks, and decide whether the machine can build and whether it can serve."""

from msgspec import Struct

from rocmbuild.checks import Check, passed
from rocmbuild.doctor import machine
from rocmbuild.doctor.building import build_checks
from rocmbuild.doctor.serving import serve_checks
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import HostError, UsageError
from rocmbuild.host.gpus import Gpu, find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.sources import naming
from rocmbuild.sources.git import Pins
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.catalogue import Catalogue
from rocmbuild.stacks.choice import Choice, choose
from rocmbuild.stacks.releases import Facts


class Examination(Struct, frozen=True):
    choice: Choice
    gpus: list[Gpu]
    build: list[Check]
    serve: list[Check]

    @property
    def fit_to_build(self) -> bool:
        return passed(self.build)

    @property
    def fit_to_serve(self) -> bool:
        in_wsl = any(check.id == "wsl" for check in self.serve)
        return bool(self.gpus) and not in_wsl and passed(self.serve)


def examine(settings: Settings, view: HostView) -> Examination:
    gpus, known = find_gpus(view), catalogue.load(settings)
    pins = Pins(Workspace(settings.work_dir).git_pins)
    source = naming.origin(settings, known).as_pinned(pins)
    guess = naming.guess(source, known)
    # A source that hasn't been fetched is only guessed at, and a guess must not refuse a ROCm.
    vllm = guess if settings.rocm == "auto" else source.facts
    choice = _choose(settings, known, gpus, view, vllm)
    build = [
        *build_checks(settings, choice, view, known.largest_compile(guess.version)),
        machine.disk(settings, view),
        *machine.work_folder(settings),
    ]
    return Examination(choice, gpus, build, serve_checks(settings, choice, view))


def _choose(
    settings: Settings, known: Catalogue, gpus: list[Gpu], view: HostView, vllm: Facts | None
) -> Choice:
    try:
        return choose(settings, known, view, vllm)
    except UsageError as error:
        if settings.arch or settings.rocm != "auto":
            raise
        # No stack fits the GPUs that were detected. Report a finding, not a usage error.
        archs = tuple(sorted({gpu.arch for gpu in gpus} & set(known.pins.targets)))
        stack = next(stack for stack in known.stacks.values() if stack.default)
        return Choice(archs, stack, problems=[HostError(error.message, error.fix)])


# Scripts may still use the former name.
Report = Examination
