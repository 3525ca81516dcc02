"""`rocmbuild plan`."""

import click
from packaging.version import Version

from rocmbuild.builds import kept_source
from rocmbuild.builds.store import BuildStore, require_valid_name
from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.credentials import storable
from rocmbuild.engine.runner import plan
from rocmbuild.engine.stage import Outcomes
from rocmbuild.errors import counted
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.pipeline import changes, run
from rocmbuild.pipeline.request import Request
from rocmbuild.ui.builds import show_changes
from rocmbuild.ui.messages import show, show_note, show_table

_FULL_COMPILE = (
    "No build here has this vLLM version for these GPUs, so expect a full compile. Only objects"
    " that are in the compiler cache are quick."
)


@subcommand("plan", BUILD_SETTINGS)
@click.option("--name", metavar="NAME", help="The name that `all` would keep the build under.")
def command(call: Call, name: str | None) -> None:
    """Show what `all` would do, and why. Uses no network and changes nothing.

    \b
    Example:
      rocmbuild plan --arch gfx1151 --rocm 7.2
    """
    if name is not None:
        require_valid_name(name := name.strip())
    current = kept_source.current_record(call.settings)
    request = Request.of(kept_source.with_source_of(current, call.settings), HostView(), name)
    differences = changes.from_build(current, request) if current else []
    choice, torch, made = request.choice, request.torch, Outcomes()
    steps = plan(run.stages_of(request, made), made, request.workspace)
    system = choice.stack.compiler == "system"
    stack = {
        "rocm": choice.stack.rocm,
        "compiler": choice.stack.compiler,
        "rocm_path": choice.rocm and choice.rocm.root,
        "torch": torch.which if torch.which[0].isdigit() else f"{torch.torch} {torch.which}",
        "torch_index": storable(torch.index),
        "arch": choice.archs,
        "vllm": storable(request.settings.vllm),
        "commit": (commit := request.origin.pinned_commit),
        "python": request.settings.python,
    }
    problems = [{"message": p.message, "fix": p.fix} for p in choice.problems]
    if not request.origin.facts:
        unknown = "This source hasn't been fetched yet. Its requirements may change torch and ROCm."
        choice.notes.append(Note(unknown))
    elif request.settings.vllm == "latest":
        choice.notes.append(
            Note(f"latest is {request.vllm.version}, unless the index has a newer one.")
        )
    if any(step.name == "vllm" and step.action == "run" for step in steps) and _is_new(request):
        choice.notes.append(Note(_FULL_COMPILE))
    notes = [note.text for note in choice.notes]
    call.answer.update(
        stack=stack, stages=steps, jobs=request.jobs(), notes=notes, problems=problems
    )
    call.answer["changes"] = differences
    if call.as_json:
        return
    where = f"at {stack['rocm_path'] or '(missing)'}" if system else "from AMD's pip SDK"
    source = f"{stack['vllm']} (commit {commit[:12]})" if commit else stack["vllm"]
    show(f"{source} for {', '.join(choice.archs)}, {counted(request.jobs(), 'job')}", "vLLM   ")
    show(f"{stack['rocm']} {where}", "ROCm   ")
    show(f"{stack['torch']} from {stack['torch_index']}", "torch  ")
    show()
    if current:
        show_changes(current, differences, kept_source.kept_source(current, request.settings), show)
        if not differences:
            show(f"No setting differs from the current build, {current.id}.")
        show()
    styles = ["bold" if step.action == "run" else "dim" for step in steps]
    show_table((), [(f"  {step.action}", step.name, step.reason) for step in steps], styles=styles)
    for note in choice.notes:
        show_note(note)
    for problem in choice.problems:
        show(f"{problem.message} {problem.fix}", "`all` would stop: ", "bold red")


def _is_new(request: Request) -> bool:
    release, builds = Version(request.vllm.version).release, BuildStore(request.workspace).all()
    return not any(
        Version(one.record.vllm).release == release and {*one.record.arch} == {*request.archs}
        for one in builds
    )
