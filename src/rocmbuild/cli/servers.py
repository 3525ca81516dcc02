"""Shared by `serve` and `tune`: model arguments, preflight failures and start-up progress."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import click
import platformdirs
from msgspec.structs import replace

from rocmbuild.builds import verdict as checking
from rocmbuild.checks import Check, passed, standing_checks
from rocmbuild.cli.common import Call
from rocmbuild.errors import CheckError, HostError, UsageError
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.models import recipes
from rocmbuild.models.recipes import Recipe
from rocmbuild.serving import preflight, server, verdict
from rocmbuild.serving.plan import Plan
from rocmbuild.serving.request import ServerInputs
from rocmbuild.ui import builds
from rocmbuild.ui.messages import duration, say, show_checks, show_note
from rocmbuild.verify import run

SETTINGS = ("arch", "venv", "skip-gpu-test", "offline", "work-dir", "cache-dir")
SECONDS = click.FloatRange(0, 86400, min_open=True)
model_option = click.option(
    "--model", metavar="DIR", help="A folder or an id, in place of the recipe's model."
)
force_option = click.option("--force", is_flag=True, help="Continue even if a check fails.")


def split(words: Sequence[str]) -> tuple[str | None, Sequence[str]]:
    """Return the recipe's name, if one is given, and vLLM's flags."""
    return (words[0], words[1:]) if words and words[0][:1] != "-" else (None, words)


def require_name(name: str | None) -> str:
    if not name:
        raise UsageError(
            "Name a recipe, a model or a folder.", "rocmbuild serve --list shows some."
        )
    return name


def log_file(name: str) -> Path:
    return platformdirs.user_log_path("rocmbuild") / f"{name}.log"


def with_verdict(
    call: Call,
    plan: Plan,
    venv: Path,
    view: HostView,
    checks: Sequence[Check],
    *,
    dry_run: bool,
    force: bool,
) -> list[Check]:
    """Return `checks` with the build's verdict, after checking a build that is new to this GPU.

    Those checks take minutes, so they run only if nothing else stops the server.
    """
    checks, patterns = [*checks, *verdict.target(plan, venv, view)], call.settings.skip_gpu_test
    stored = checking.stored(venv)
    due = verdict.due(plan, venv, stored, patterns, view)
    is_hopeless = not (passed(checks) and run.is_usable(stored))
    if due.names and not dry_run and (force or not is_hopeless):
        say("Checking the build on this GPU, driver and firmware. This takes a few minutes, once.")
        settings, record = replace(call.settings, skip_gpu_test=due.skip), checking.record_of(venv)
        found, log = checking.run(
            venv, record, settings, view, archs=due.archs, only=due.names, models=due.models
        )
        builds.show_build_checks(found)
        if log:
            say(str(log), "Log:       ")
        call.answer["build_checks"] = found
        kept = {check.id: check for check in checking.record_results(venv, found, show_note)}
        # What this run found counts now, even where the record keeps another GPU's result.
        stored = tuple((kept | {one.id: one for one in standing_checks(stored, found)}).values())
        due = replace(due, names=tuple(check.id for check in found if check.lacked_memory))
    return [*verdict.checks(plan, stored, due), *checks]


def require_passed(
    plan: Plan,
    checks: Sequence[Check],
    listed: Mapping[str, Recipe],
    force: bool,
    vllm: str | None = None,
) -> None:
    """Show the plan's warnings and the checks, and raise an error for the first failed check.

    With the build's `vllm` version, the error suggests only recipes that this version runs.
    """
    for warning in plan.warnings:
        show_note(Note(warning, warning=True))
    failures = [check for check in checks if check.status == "fail"]
    # --force is for a check that may be wrong, and must not open a server by the way.
    if exposed := next((check for check in failures if check.id == "exposure"), None):
        raise UsageError(f"{plan.recipe.name} was not started. {exposed.detail}", exposed.fix)
    failed = None if force else next(iter(failures), None)
    show_checks(check for check in checks if check is not failed)
    if not failed:
        return
    fix = failed.fix
    if failed.id in ("gpu", "format", "memory"):
        usable = [r for r in listed.values() if not (vllm and preflight.release_needed(r, vllm))]
        target = replace(plan.target, features=())
        names = preflight.fitting(usable, plan.device, recipes.serving_catalogue(), target)
        verdict = "fit this GPU" if plan.device.memory else "this GPU may run, if it has the memory"
        fix += f" Recipes that {verdict}: {', '.join(names) or 'none'}."
    raise (CheckError if failed.id in ("build", "faults") else HostError)(
        f"{plan.recipe.name} was not started. {failed.detail}", f"{fix} --force tries anyway."
    )


def pin_revisions(setup: ServerInputs) -> None:
    for sentence in setup.revisions.save() if setup.revisions else ():
        show_note(Note(sentence))


def watcher(verbose: bool, ready: Callable[[float], None] | None = None) -> server.Watcher:
    def step(text: str, seconds: float) -> None:
        say(text, f"{duration(seconds):>12}  ", "dim")

    return server.Watcher(
        line=say if verbose else lambda line: None,
        step=step,
        ready=ready or (lambda seconds: step("ready", seconds)),
    )
