"""`rocmbuild bisect`."""

import click

from rocmbuild import bisect
from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.pipeline import run
from rocmbuild.settings import EVERYDAY
from rocmbuild.ui import progress
from rocmbuild.ui.messages import say, show_excerpt

# A bisect makes no wheelhouse and no link, and builds only commits of one repository.
_IDLE = ("editable", "lock", "upgrade", "upgrade-source", "bundle", "out", "venv")


@subcommand(
    "bisect",
    [name for name in BUILD_SETTINGS if name not in _IDLE],
    {EVERYDAY: ("run", "skip", "restart")},
)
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
def bisect_command(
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
    try:
        with progress.watching() as show:
            finding = bisect.find(call.settings, good, bad, script, skip, show, restart=restart)
    except run.UnfitHost as error:
        call.answer["checks"] = error.checks
        raise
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
