"""`rocmbuild all`, `stage` and `plan`.

The pipeline is imported late, so that --help is quick and the check of the current build's files
can start before it.
"""

import shlex
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import replace

from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.credentials import storable
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import counted
from rocmbuild.events import Compared, Event, Finished
from rocmbuild.owned import STAGES
from rocmbuild.packages import integrity
from rocmbuild.ui import messages, progress
from rocmbuild.ui.messages import say, show

if TYPE_CHECKING:
    from rocmbuild.pipeline.run import BuildPlan, Result


@subcommand("all", BUILD_SETTINGS)
@click.option(
    "--name", metavar="NAME", help="Keep the build under this name, and don't make it current."
)
@click.option("--force", is_flag=True, help="Make the build current even if it fails a check.")
def all_command(call: Call, name: str | None, force: bool) -> None:
    """Build vLLM, check it, and write a wheelhouse. Stages that are up to date are skipped.

    \b
    Examples:
      rocmbuild all
      rocmbuild all --arch gfx1150,gfx1151 --flash-attn --bundle
      rocmbuild all --name my-patch --patch fix.patch
      rocmbuild all --vllm ~/src/vllm --editable
    """
    if name and "venv" not in call.flags:  # The link in the settings is what the user serves from.
        call.settings = replace(call.settings, venv=None)
    with integrity.check_ahead(Workspace(call.settings.work_dir).current_link):
        _show_result(call, _run(call, name=name, force=force))


@subcommand("stage", BUILD_SETTINGS)
@click.argument("name", type=click.Choice(STAGES, case_sensitive=False), metavar="NAME")
@click.option("--force", is_flag=True, help="Rerun the stage, reusing none of its earlier work.")
def stage_command(call: Call, name: str, force: bool) -> None:
    """Run the stage NAME, after the stages it depends on. `rocmbuild plan` lists the stages.

    \b
    Examples:
      rocmbuild stage canary --arch gfx1151
      rocmbuild stage vllm --force
    """
    _show_result(call, _run(call, last=name, rerun=force))


@subcommand("plan", BUILD_SETTINGS)
@click.option("--name", metavar="NAME", help="The name that `all` would keep the build under.")
def plan_command(call: Call, name: str | None) -> None:
    """Show what `all` would do, and why. Uses no network and changes nothing.

    \b
    Example:
      rocmbuild plan --arch gfx1151 --rocm 7.2
    """
    from rocmbuild.pipeline import run

    _show_plan(call, run.plan(call.settings, name))


def _run(call: Call, **options: Any) -> "Result":
    """Run the pipeline, and put its events on the screen and into the JSON answer."""
    from rocmbuild.pipeline import run

    stages: list[dict[str, Any]] = []
    call.answer.update(wheelhouse=None, wheel=None, venv=None, stages=stages, checks=[], changes=[])

    def emit(event: Event) -> None:
        if isinstance(event, Compared):
            call.answer["changes"] = event.changes
        elif isinstance(event, Finished):
            seconds = round(event.seconds, 2)
            stages.append({"name": event.stage, "status": event.status, "seconds": seconds})
            stages.sort(key=lambda one: STAGES.index(one["name"]))
        view(event)

    with progress.watching() as view:
        try:
            return run.run_stages(call.settings, emit, **options)
        except run.UnfitHost as error:
            call.answer["checks"] = error.checks
            raise


def _show_result(call: Call, result: "Result") -> None:
    from rocmbuild.ui import builds
    from rocmbuild.wheelhouse.manifest import SETUP_SCRIPT

    if not result.venv:
        return
    request, wheel, build, replaced = result.request, result.wheel, result.build, result.replaced
    call.answer.update(
        venv=result.venv,
        wheel=wheel,
        wheelhouse=wheel and request.settings.out,
        checks=result.checks,
        build=build and builds.build_as_json(build),
        replaced=replaced and replaced.record.id,
        untested=request.is_untested,
        without_rust=request.without_rust,
    )
    builds.show_result(wheel, result.venv, result.checks, build, replaced, request.force)
    if result.passed or request.force:
        if wheel and build and request.settings.bundle:
            script = shlex.quote(str(request.settings.out / SETUP_SCRIPT))
            say("copy the wheelhouse to another machine, and run there:", "Bundle:    ")
            say(f"python{build.record.settings['python']} {script}", " " * 11)
        if lacking := request.without_rust:
            say(f"{', '.join(lacking)}. --rust builds these.", "Left out:  ")
        if request.is_untested:
            say(request.untested_note, "Note:      ")
        if newest := request.newer_release:
            say(f"--vllm latest builds the newest vLLM, {newest} or later.", "Newer:     ")
    if not result.passed:
        raise result.failure(builds.fate(build, request.force) if build else "")


def _show_plan(call: Call, plan: "BuildPlan") -> None:
    request, compared, steps = plan.request, plan.compared, plan.steps
    choice, torch, commit = request.choice, request.torch, request.origin.pinned_commit
    stack = {
        "rocm": choice.stack.rocm,
        "compiler": choice.stack.compiler,
        "rocm_path": choice.rocm and choice.rocm.root,
        "torch": torch.which if torch.which[0].isdigit() else f"{torch.torch} {torch.which}",
        "torch_index": storable(torch.index),
        "arch": choice.archs,
        "vllm": storable(request.settings.vllm),
        "commit": commit,
        "python": request.settings.python,
    }
    call.answer.update(
        stack=stack,
        stages=steps,
        jobs=request.jobs(),
        notes=[note.text for note in plan.notes],
        problems=[{"message": one.message, "fix": one.fix} for one in choice.problems],
        changes=compared.changes if compared else [],
    )
    if call.as_json:
        return
    is_system = choice.stack.compiler == "system"
    where = f"at {stack['rocm_path'] or '(missing)'}" if is_system else "from AMD's pip SDK"
    source = f"{stack['vllm']} (commit {commit[:12]})" if commit else stack["vllm"]
    show(f"{source} for {', '.join(choice.archs)}, {counted(request.jobs(), 'job')}", "vLLM   ")
    show(f"{stack['rocm']} {where}", "ROCm   ")
    show(f"{stack['torch']} from {stack['torch_index']}", "torch  ")
    show()
    if compared:
        messages.show_changes(compared, show)
        if not compared.changes:
            show(f"No setting differs from the current build, {compared.current}.")
        show()
    rows = [(f"  {step.action}", step.name, step.reason) for step in steps]
    styles = ["bold" if step.action == "run" else "dim" for step in steps]
    messages.show_table((), rows, styles=styles)
    for note in plan.notes:
        messages.show_note(note)
    for problem in choice.problems:
        show(f"{problem.message} {problem.fix}", "`all` would stop: ", "bold red")
