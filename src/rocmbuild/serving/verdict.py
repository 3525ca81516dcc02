"""Whether a build may serve a model here: its targets, its checks on this GPU, its known faults."""

import os
import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from rocmbuild.builds import verdict
from rocmbuild.checks import Check, failures, known_faults, models_of, passed, standing_checks
from rocmbuild.events import Note
from rocmbuild.host import gpus
from rocmbuild.host.view import HostView
from rocmbuild.kernels import families
from rocmbuild.serving import flags, memory
from rocmbuild.serving.plan import ServerPlan
from rocmbuild.serving.preflight import installed
from rocmbuild.settings import Settings
from rocmbuild.verify import answer, faults, gpu
from rocmbuild.verify.faults import Fault
from rocmbuild.verify.run import ON_THE_GPU, is_usable
from rocmbuild.wheels.metadata import Label, is_without_fixes


class _Due(Struct, frozen=True):
    """The checks that have yet to run on this GPU. `names` is empty if there are none."""

    names: tuple[str, ...]
    host: str
    archs: tuple[str, ...]
    models: tuple[str, ...]
    skip: tuple[str, ...]
    obstacle: str | None
    """Why the checks on the GPU don't run."""


class BuildWatcher(Protocol):
    def note(self, note: Note) -> None: ...
    def checking_build(self) -> None: ...
    def build_checked(self, checks: Sequence[Check], log: Path | None) -> None: ...


def with_build_checks(
    plan: ServerPlan,
    venv: Path,
    settings: Settings,
    view: HostView,
    checks: Sequence[Check],
    watcher: BuildWatcher,
    *,
    dry_run: bool,
    force: bool,
) -> list[Check]:
    """Return `checks` with the build's verdict, after checking a build that is new to this GPU.

    Those checks take minutes, so they run only if nothing else stops the server.
    """
    checks, stored = [*checks, *_target(plan, venv, view)], verdict.stored(venv)
    due = _due(plan, venv, stored, settings.skip_gpu_test, view)
    if due.names and not dry_run and (force or (passed(checks) and is_usable(stored))):
        watcher.checking_build()
        settings, record = replace(settings, skip_gpu_test=due.skip), verdict.record_of(venv)
        found, log = verdict.run(
            venv, record, settings, view, archs=due.archs, only=due.names, models=due.models
        )
        watcher.build_checked(found, log)
        kept = {check.id: check for check in verdict.record_results(venv, found, watcher.note)}
        # What this run found counts now, even where the record keeps another GPU's result.
        stored = tuple((kept | {one.id: one for one in standing_checks(stored, found)}).values())
        due = replace(due, names=tuple(check.id for check in found if check.lacked_memory))
    return [*_for_server(plan, stored, due), *checks]


def spoiled_by(plan: ServerPlan, names: Iterable[str]) -> list[Fault]:
    """Return those of the known faults `names` that would spoil this server."""
    listed = filter(None, map(faults.load().get, names))
    return [fault for fault in listed if _is_among(plan, fault) and not _avoids(plan, fault)]


def _target(plan: ServerPlan, venv: Path, view: HostView) -> list[Check]:
    """Check that the build has code for the GPU. Only rocmbuild's builds name their targets."""
    label, device = Label.of(installed(venv, "vllm") or ""), plan.device
    present = [one.arch for one in gpus.find_gpus(view)]
    if not label or not (arch := device.arch or next(iter(present), None)):
        return []
    if arch in label.archs:
        return [Check("target", "ok", f"The build is for {arch}.")]
    detail = f"The build is for {', '.join(label.archs)}, and the GPU is a {arch}."
    if (posing := _overridden_arch()) in label.archs:
        detail += f" HSA_OVERRIDE_GFX_VERSION passes it off as a {posing}, which nothing checks."
        return [Check("target", "warn", detail, f"Build with rocmbuild all --arch {arch}.")]
    fix = f"Build with rocmbuild all --arch {arch}."
    if others := [one for one in present if one in label.archs]:
        fix = f"Pass --arch {others[0]} to serve on that GPU. Or build with --arch {arch}."
    # With no such GPU in the machine, the user is only planning for it.
    return [Check("target", "fail" if arch in present else "warn", detail, fix)]


def _due(
    plan: ServerPlan,
    venv: Path,
    stored: Sequence[Check],
    skip_patterns: Sequence[str],
    view: HostView,
) -> _Due:
    """Return the checks to run before a server starts, given the build's `stored` checks."""
    by_name = {check.id: check for check in stored}
    skip = gpu.skipped(skip_patterns)
    on_gpu = [check for check in stored if check.id in ON_THE_GPU]
    if any(check.hosts for check in on_gpu):  # The user left these out of a run on a GPU.
        skip |= {test for check in on_gpu for test in check.skipped} & {*gpu.TESTS, "answer"}
    archs = (plan.device.arch,) if plan.device.arch else ()
    label = Label.of(installed(venv, "vllm") or "")
    obstacle = gpu.obstacle(view, archs)
    if not obstacle and label and {*archs}.isdisjoint(label.archs):
        obstacle = "the GPU is not a target"
    models, here = _models(plan, venv, stored), gpus.describe_gpus(view, archs)

    def lacks(name: str, wanted: Iterable[str] = ()) -> bool:
        check = by_name.get(name)
        if not check or (name in ON_THE_GPU and here not in check.hosts):
            return True
        return not {*wanted} <= {*check.models, *models_of([check])}

    names = [one.id for one in stored if one.lacked_memory and one.id not in ON_THE_GPU]
    if not obstacle:
        names += ["gpu"] * (lacks("gpu") and not gpu.TESTS.keys() <= skip)
        if "answer" not in skip and (with_twins := answer.load_twins().keys() & models):
            names += ["answer"] * lacks("answer", with_twins)
            names += ["model"] * ("answer" in names and lacks("model", with_twins))
    if not obstacle and {*gpu.TESTS, "answer"} <= skip and lacks("gpu"):
        obstacle = "--skip-gpu-test names every test"
    return _Due(tuple(dict.fromkeys(names)), here, archs, models, tuple(sorted(skip)), obstacle)


def _for_server(plan: ServerPlan, stored: Sequence[Check], left: _Due) -> list[Check]:
    """Return what a build's checks mean for this server. `left` holds those that didn't run."""
    found = [_verdict(stored, left)]
    if spoiling := spoiled_by(plan, known_faults(stored)):
        said = "; ".join(f"{fault.name}, by which {fault.effect}" for fault in spoiling)
        detail = f"This build lacks rocmbuild's patches. The model meets its known fault {said}."
        fix = "Serve it from a build that rocmbuild all made without --stock or --editable."
        found.append(Check("faults", "fail", detail, fix))
    return found


def _verdict(stored: Sequence[Check], left: _Due) -> Check:
    if failed := [check for check in stored if check.status == "fail"]:
        detail = f"The build failed these checks: {failures(failed)}. {failed[0].detail}."
        fix = (
            "rocmbuild verify checks it again, and rocmbuild use switches to another of those that"
            " rocmbuild builds lists."
        )
        return Check("build", "fail", detail, fix)
    if short := [one for one in stored if one.lacked_memory and one.id in left.names]:
        return Check("build", "warn", f"The build is unchecked: {short[0].detail}.", short[0].fix)
    if left.names:
        detail = f"These checks have yet to run on this GPU: {', '.join(left.names)}."
        return Check("build", "skip", f"{detail} They run before a server starts.")
    if left.obstacle:
        return Check("build", "skip", f"The build isn't checked on this GPU: {left.obstacle}.")
    ran = " and ".join(one.id for one in stored if left.host in one.hosts)
    if known := known_faults(stored):
        return Check("build", "warn", f"The build has the known faults {', '.join(known)}.")
    if not ran:
        return Check("build", "skip", "No check of this build has run on this GPU.")
    if left_out := {test for one in stored for test in one.skipped} & {*left.skip}:
        detail = (
            "The build is only partly checked on this GPU, because --skip-gpu-test left out"
            f" {len(left_out)} of the {len(gpu.TESTS) + 1} tests."
        )
        return Check("build", "warn", detail, "Run rocmbuild verify without that setting.")
    return Check("build", "ok", f"The build passed {ran} on this GPU, driver and firmware.")


def _models(plan: ServerPlan, venv: Path, stored: Sequence[Check]) -> tuple[str, ...]:
    """Return the build's own models, and the served model if it may show a known fault."""
    own, record = models_of(stored), verdict.record_of(venv)
    vllm = installed(venv, "vllm")
    possible: list[Fault] = []
    if vllm and is_without_fixes(vllm, record.settings if record else {}):
        possible = spoiled_by(plan, faults.of_release(vllm))
    tests = [pattern for fault in possible for pattern in fault.shows]
    served = [name for name in plan.checkpoint.architectures if name in answer.load_twins()]
    more = [name for name in served if not own or _matches([name], tests)]
    return tuple(dict.fromkeys((*own, *more)))


def _is_among(plan: ServerPlan, fault: Fault) -> bool:
    checkpoint, spoils = plan.checkpoint, fault.spoils
    methods = [checkpoint.quantization or "", flags.text(plan.effective_flags, "quantization")]
    named = (
        (checkpoint.architectures, spoils.architectures),
        (methods, spoils.quantizations),
        (families.describe("", checkpoint, {}).traits, spoils.traits),
    )
    sized = ((checkpoint.experts, spoils.experts), (checkpoint.hidden_size, spoils.hidden_size))
    return all(_matches(names, patterns) for names, patterns in named if patterns) and all(
        limits[0] <= size <= limits[1] for size, limits in sized if limits
    )


def _avoids(plan: ServerPlan, fault: Fault) -> bool:
    def value(name: str) -> str | bool | None:
        if name.isupper():
            return plan.env[name].value if name in plan.env else os.environ.get(name)
        if name == "dtype":
            return memory.dtype(plan.checkpoint, plan.effective_flags)
        return flags.text(plan.effective_flags, name) or flags.is_on(plan.effective_flags, name)

    return any(value(name) in values for name, values in fault.unless.items())


def _matches(names: Iterable[str], patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)


def _overridden_arch() -> str | None:
    found = re.fullmatch(r"(\d+)\.(\d+)\.(\d+)", os.environ.get("HSA_OVERRIDE_GFX_VERSION", ""))
    return f"gfx{int(found[1])}{int(found[2]):x}{int(found[3]):x}" if found else None
