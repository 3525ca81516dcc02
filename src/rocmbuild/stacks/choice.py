"""Choose the stack that suits a vLLM source, the settings and the machine."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from rocmbuild.errors import HostError, UsageError, suggest
from rocmbuild.events import Note
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.stacks import layouts
from rocmbuild.stacks.catalogue import Catalogue, Facts, Stack, is_among
from rocmbuild.stacks.layouts import Rocm

_ASSUMED_ARCH = "gfx1151"


class StackQuery(Struct, frozen=True):
    archs: tuple[str, ...]
    vllm: Facts | None
    catalogue: Catalogue

    @property
    def version(self) -> str | None:
        """The vLLM version that is compared with the catalogue's version ranges."""
        return self.catalogue.likeness(self.vllm)[0] if self.vllm else None

    @property
    def torch(self) -> str:
        return self.vllm.torch if self.vllm else ""

    def lack(self, stack: Stack) -> str | None:
        """Return why a build with `stack` is impossible, as in "has no torch for gfx906"."""
        if not stack.covers(self.archs):
            return f"has no torch for {' with '.join(self.archs)}"
        if self.vllm and not stack.has_torch(self.vllm.torch):
            return f"has no torch {self.vllm.torch}, which vLLM {self.vllm.version} needs"
        return None

    def objection(self, stack: Stack) -> str | None:
        """Return why `stack` is impossible, or is known to fail."""
        lack = self.lack(stack)
        return f"it {lack}" if lack else stack.failure(self.archs, self.version)

    def workable(self) -> list[Stack]:
        return [stack for stack in self.catalogue.stacks.values() if not self.objection(stack)]

    def alternatives(self) -> str:
        """Return the fix for an impossible request."""
        if names := [stack.rocm for stack in self.workable()]:
            return f"Use --rocm {' or '.join(names)}."
        if not any(stack.covers(self.archs) for stack in self.catalogue.stacks.values()):
            return "Build each target alone."
        return (
            "Upgrade rocmbuild, or name a ROCm with --rocm and an index that has that torch with"
            " --torch-index."
        )

    def default(self) -> Stack:
        """Return the pip SDK to take: the source's own, a preferred one, or else the oldest."""

        def rank(stack: Stack) -> tuple[bool, bool]:
            if not (vllm := self.vllm):
                return False, False
            preferred = stack.preferred_for and is_among(self.version or "0", stack.preferred_for)
            return stack.rocm != vllm.rocm, not preferred

        workable = self.workable()
        if defaults := [stack for stack in workable if stack.default]:
            return min(defaults, key=rank)
        wanted = f"torch {self.vllm.torch}" if self.vllm else "torch"
        wanted += f" for {' with '.join(self.archs)}"
        for stack in () if workable else reversed(self.catalogue.stacks.values()):
            if not self.lack(stack):
                raise UsageError(
                    f"Only ROCm {stack.rocm} has a {wanted}, and {self.objection(stack)}.",
                    f"To build with it anyway, pass --rocm {stack.rocm}.",
                )
        if not workable:
            raise UsageError(f"No stack has a {wanted}.", self.alternatives())
        raise UsageError(
            f"AMD's pip SDK has no {wanted}.",
            f"Install ROCm {workable[-1].rocm}, and pass --rocm {workable[-1].rocm}.",
        )


class PassedOver(Struct, frozen=True):
    """An installed ROCm that `auto` didn't take, and the note that says why."""

    rocm: Rocm
    note: Note
    is_incomplete: bool
    """Whether its missing packages are the reason."""


class StackChoice(Struct):
    """The chosen stack. `problems` say why `all` can't go on.

    A stack is chosen even then, so that `plan` can print it.
    """

    archs: tuple[str, ...]
    stack: Stack
    rocm: Rocm | None = None
    """The installed ROCm to compile with. None for the pip SDK, or if it is missing."""
    notes: list[Note] = []
    problems: list[HostError] = []
    passed_over: list[PassedOver] = []
    why_sdk: Note | None = None
    """The one of the `notes` that says why the pip SDK is used, unless the user asked for it."""

    @property
    def family(self) -> str:
        return self.stack.family(self.archs[0])


def require_known_targets(archs: Sequence[str], catalogue: Catalogue) -> None:
    for arch in archs:
        if arch not in catalogue.pins.targets:
            raise UsageError(f"vLLM has no target {arch}.", suggest(arch, catalogue.pins.targets))


def choose(
    settings: Settings, catalogue: Catalogue, view: HostView, vllm: Facts | None
) -> StackChoice:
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


def _named(settings: Settings, query: StackQuery, view: HostView) -> StackChoice:
    wanted, stacks = settings.rocm, query.catalogue.stacks
    if wanted.startswith("/"):
        rocm = layouts.read(view, Path(wanted), torch=query.torch)
        if not rocm or rocm.series not in stacks:
            found = f"ROCm {rocm.version} is not in the catalogue" if rocm else "There is no ROCm"
            fix = f"Point --rocm at one of {', '.join(stacks)}, or leave it out."
            problem = HostError(f"{found} at {wanted}.", fix)
            return StackChoice(query.archs, query.default(), problems=[problem])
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


def _automatic(query: StackQuery, view: HostView) -> StackChoice:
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
        choice = StackChoice(query.archs, stack, notes=[note], why_sdk=note)
    choice.passed_over = passed_over
    choice.notes[:0] = [one.note for one in passed_over]
    return choice


def _with(stack: Stack, rocm: Rocm | None, archs: tuple[str, ...]) -> StackChoice:
    choice = StackChoice(archs, stack)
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
