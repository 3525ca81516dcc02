"""Choose one stack from the settings and the machine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from rocmbuild.errors import HostError, UsageError, suggest
from rocmbuild.events import Note
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.stacks import layouts
from rocmbuild.stacks.catalogue import Catalogue, Stack
from rocmbuild.stacks.layouts import Rocm
from rocmbuild.stacks.query import StackQuery
from rocmbuild.stacks.releases import Facts

_ASSUMED_ARCH = "gfx1151"


@dataclass(frozen=True)
class PassedOver:
    """An installed ROCm that `auto` didn't take, and the note that says why."""

    rocm: Rocm
    note: Note
    is_incomplete: bool
    """Whether its missing packages are the reason."""


@dataclass
class Choice:
    """The chosen stack. `problems` say why `all` can't go on.

    A stack is chosen even then, so that `plan` can print it.
    """

    archs: tuple[str, ...]
    stack: Stack
    rocm: Rocm | None = None
    """The installed ROCm to compile with. None for the pip SDK, or if it is missing."""
    notes: list[Note] = field(default_factory=list)
    problems: list[HostError] = field(default_factory=list)
    passed_over: list[PassedOver] = field(default_factory=list)
    why_sdk: Note | None = None
    """The one of the `notes` that says why the pip SDK is used, unless the user asked for it."""

    @property
    def family(self) -> str:
        return self.stack.family(self.archs[0])


def require_known_targets(archs: Sequence[str], catalogue: Catalogue) -> None:
    for arch in archs:
        if arch not in catalogue.pins.targets:
            raise UsageError(f"vLLM has no target {arch}.", suggest(arch, catalogue.pins.targets))


def choose(settings: Settings, catalogue: Catalogue, view: HostView, vllm: Facts | None) -> Choice:
    """Return the stack, GPU targets and ROCm to build with.

    `vllm` is None for a source that hasn't been fetched yet, whose needs then play no part.
    """
    archs = settings.arch
    detected: tuple[str, ...] = ()
    require_known_targets(archs, catalogue)
    if not archs:
        detected = tuple(sorted({gpu.arch for gpu in find_gpus(view)}))
        archs = tuple(arch for arch in detected if arch in catalogue.pins.targets)
    query = StackQuery(archs or (_ASSUMED_ARCH,), vllm, catalogue)
    choice = _automatic(query, view) if settings.rocm == "auto" else _named(settings, query, view)
    if not archs:
        found = (
            f"vLLM doesn't support {', '.join(detected)}" if detected else "No AMD GPU was found"
        )
        fix = f"Name the target, as in --arch {_ASSUMED_ARCH}. Building needs no GPU."
        choice.problems.insert(0, HostError(f"{found}, and --arch was not given.", fix))
    elif detected:
        choice.notes.insert(0, Note(f"Detected {', '.join(archs)}."))
    stack, where = choice.stack, f"ROCm {choice.stack.rocm}"
    cautions = {f"{where} on {arch}": stack.crashes.get(arch) for arch in choice.archs}
    if vllm:
        cautions[f"{where} with vLLM {vllm.version}"] = stack.failure((), query.version)
        cautions[f"{where} with torch {vllm.torch}"] = stack.torch_warnings.get(vllm.torch)
    choice.notes += [Note(f"{what}: {why}.", True) for what, why in cautions.items() if why]
    return choice


def _named(settings: Settings, query: StackQuery, view: HostView) -> Choice:
    wanted, stacks = settings.rocm, query.catalogue.stacks
    if wanted.startswith("/"):
        rocm = layouts.read(view, Path(wanted), torch=query.torch)
        if not rocm or rocm.series not in stacks:
            found = f"ROCm {rocm.version} is not in the catalogue" if rocm else "There is no ROCm"
            fix = f"Point --rocm at one of {', '.join(stacks)}, or leave it out."
            problem = HostError(f"{found} at {wanted}.", fix)
            return Choice(query.archs, query.default(), problems=[problem])
        wanted, found_here = rocm.series, [rocm]
    elif wanted in stacks:
        found_here = [
            rocm for rocm in layouts.installed(view, query.torch) if rocm.series == wanted
        ]
    else:
        raise UsageError(f"ROCm {wanted} is not in the catalogue.", suggest(wanted, stacks))
    # Another index, a lock or a nightly may well have a torch that the stack's releases lack.
    nightly = settings.torch not in ("auto", "release")
    any_torch = settings.torch_index or settings.lock or nightly
    if lack := (replace(query, vllm=None) if any_torch else query).lack(stacks[wanted]):
        raise UsageError(f"ROCm {wanted} {lack}.", query.alternatives())
    return _with(
        stacks[wanted], min(found_here, key=lambda r: len(r.lacks), default=None), query.archs
    )


def _automatic(query: StackQuery, view: HostView) -> Choice:
    passed_over: list[PassedOver] = []
    for rocm in layouts.installed(view, query.torch):
        stack, warning, is_incomplete = query.catalogue.stacks.get(rocm.series), True, False
        if stack is None:
            reason = "the catalogue has no torch for it"
        elif objection := query.objection(stack):
            reason = objection
        elif stack.compiler == "system" and rocm.lacks:
            reason, is_incomplete = f"it lacks {', '.join(rocm.lacks)}", True
        elif stack.compiler == "sdk" and stack is not query.default():
            # Its torch brings its own ROCm, so the installed one is no reason to change stacks.
            reason, warning = f"pass --rocm {stack.rocm} to build with that release", False
        else:
            choice = _with(stack, rocm, query.archs)
            break
        note = Note(f"Not using ROCm {rocm.version} at {rocm.root}: {reason}.", warning)
        passed_over.append(PassedOver(rocm, note, is_incomplete))
    else:
        stack, why = query.default(), "" if passed_over else "No ROCm is installed. "
        note = Note(f"{why}Using AMD's pip SDK {stack.rocm}, inside the build environment.")
        choice = Choice(query.archs, stack, notes=[note], why_sdk=note)
    choice.passed_over = passed_over
    choice.notes[:0] = [one.note for one in passed_over]
    return choice


def _with(stack: Stack, rocm: Rocm | None, archs: tuple[str, ...]) -> Choice:
    choice = Choice(archs, stack)
    if stack.compiler == "sdk":
        if rocm:
            choice.why_sdk = Note(
                f"ROCm {rocm.version} is at {rocm.root}, but its torch brings its own ROCm"
                f" libraries. Using AMD's pip SDK {stack.rocm}, which matches them."
            )
            choice.notes.append(choice.why_sdk)
        return choice
    choice.rocm = rocm
    if rocm is None or rocm.lacks:
        state = f"at {rocm.root} lacks {', '.join(rocm.lacks)}" if rocm else "is not installed"
        choice.problems.append(
            HostError(
                f"ROCm {stack.rocm} {state}.",
                "Install AMD's rocm-dev and rocm-libs packages of that release (rocmbuild doctor"
                " gives the command), or leave out --rocm to use AMD's pip SDK.",
            )
        )
    return choice
