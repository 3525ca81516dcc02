"""`rocmbuild bisect`."""

from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild import bisect, files
from rocmbuild.bisect import Bisection, FirstBadCommit
from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.credentials import without_credentials
from rocmbuild.errors import UsageError
from rocmbuild.host.view import HostView
from rocmbuild.pipeline import run
from rocmbuild.pipeline.request import Request
from rocmbuild.process import Task
from rocmbuild.settings import Settings
from rocmbuild.sources import naming
from rocmbuild.sources.git import Git, PinnedRefs
from rocmbuild.ui import progress
from rocmbuild.ui.messages import say, show_excerpt
from rocmbuild.verify import gpu

# A bisect makes no wheelhouse and no link, and builds only commits of one repository.
_IDLE = ("editable", "lock", "upgrade", "upgrade-source", "bundle", "out", "venv")


@subcommand("bisect", [name for name in BUILD_SETTINGS if name not in _IDLE])
@click.argument("good")
@click.argument("bad")
@click.option(
    "--run",
    "script",
    metavar="COMMAND",
    help="A shell command to run in each build. Exit code 0 means good, and 125 skips the commit.",
)
@click.option("--skip", metavar="COMMIT", multiple=True, help="A commit to skip.")
@click.option("--restart", is_flag=True, help="Discard the verdicts of an interrupted run.")
def command(
    call: Call, good: str, bad: str, script: str | None, skip: tuple[str, ...], restart: bool
) -> None:
    """Find the first vLLM commit between GOOD and BAD whose build, checks or --run command fail.

    GOOD and BAD are releases, tags, branches, commits or pr/NUMBER. They are upstream's, unless
    --vllm names another repository or a checkout. The current build stays as it is. After an
    interruption, the same command resumes where it stopped. A finished bisect keeps neither its
    verdicts nor its builds.

    \b
    Examples:
      rocmbuild bisect 0.35.0 main
      rocmbuild bisect 0.35.0 0.36.0 --run 'python repro.py'
    """
    call.answer.update(commit=None, suspects=[], failure=None, verdicts=[])
    url = _repository(call.settings)
    settings = replace(
        call.settings, lock=None, venv=None, editable=False, upgrade=False, upgrade_source=False
    )
    request = Request.of(replace(settings, vllm=url), HostView())
    request.workspace.require_plain_path()
    gpu.skipped(settings.skip_gpu_test)
    with (
        progress.watching() as show,
        run.holding(request, show) as runner,
        runner.logged("bisect") as task,
    ):
        # Pin each branch to its commit at the start, so that the bisect can be resumed.
        pins = PinnedRefs(request.workspace.tree(f"bisect-{files.digest([good, bad, script])}"))
        if restart:
            files.remove(pins.folder)
        git = Git(task, settings.cache_dir, pins, settings.offline)
        refs = [bisect.ref_in(url, name) for name in (good, bad, *skip)]
        first, last, *skipped = (git.commit(ref).hash for ref in refs)
    request = Request.of(replace(settings, vllm=f"{url}@{last}"), HostView())
    with progress.watching() as show:
        try:
            request = run.prepare(request, show)
        except run.UnfitHost as error:
            call.answer["checks"] = error.checks
            raise
    # With one set of packages for all commits, only vLLM changes and the objects can be reused.
    settings = replace(settings, exclude_newer=request.as_of or "none")
    patches = [patch.sha256 for patch in request.user_patches]
    shaping = replace(settings, vllm="", patch=(), jobs=None, offline=False, given=frozenset())
    key = files.digest(
        [without_credentials(url), first, last, script, Path.cwd(), patches, shaping]
    )
    folder = request.workspace.tree(f"bisect-{key}")
    if restart:
        files.remove(folder)
    with progress.watching() as show:
        bisection = Bisection(settings, url, first, last, script, folder, show)
        finding = bisection.run(request.context.git(Task()), skipped)
    request.workspace.ledger.remove(pins.folder)
    _report(call, finding)


def _repository(settings: Settings) -> str:
    if settings.vllm.startswith("/"):
        if not Path(settings.vllm, ".git").exists():
            raise UsageError(f"{settings.vllm} is not a git checkout.", "Leave out --vllm.")
        return Path(settings.vllm).as_uri()
    ref = naming.git_ref(settings.vllm)
    return ref.url if ref else naming.UPSTREAM


def _report(call: Call, finding: FirstBadCommit) -> None:
    failure, is_certain = finding.failure, len(finding.suspects) == 1
    call.answer.update(
        commit=finding.suspects[0] if is_certain else None,
        suspects=finding.suspects,
        failure=failure,
        verdicts=finding.verdicts,
    )
    say()
    if is_certain:
        say(finding.titles[0], "First bad commit: ")
    else:
        say(label="Some commits had to be skipped. The first bad commit is one of these:")
        for title in finding.titles:
            say(f"  {title}")
    say(failure.message, "Failure: ")
    show_excerpt(failure.excerpt)
    # Without a known kind, the fix would only say to correct the error and build again.
    if failure.kind:
        say(failure.fix, "Fix:     ")
    if failure.log:
        say(str(failure.log), "Log:     ")
