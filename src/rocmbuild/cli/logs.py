"""`rocmbuild logs`."""

import click

from rocmbuild import files
from rocmbuild.builds.record import LOGS
from rocmbuild.builds.store import BuildStore
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.pipeline.run import STAGE_NAMES
from rocmbuild.ui.messages import show_verbatim


@subcommand("logs", ("work-dir",))
@click.argument(
    "stage", type=click.Choice(STAGE_NAMES, case_sensitive=False), required=False, metavar="[STAGE]"
)
@click.option("--path", "path_only", is_flag=True, help="Print only the log's path.")
@click.option("--build", metavar="NAME", help="Use the logs of the runs that made this build.")
def command(call: Call, stage: str | None, path_only: bool, build: str | None) -> None:
    """Print the log of STAGE, or of the stage that ran last.

    \b
    Examples:
      rocmbuild logs vllm | less
      tail -f "$(rocmbuild logs vllm --path)"
    """
    workspace = Workspace(call.settings.work_dir)
    logs = [workspace.log(name) for name in ([stage] if stage else STAGE_NAMES)]
    if build:
        folder = BuildStore(workspace).find(build).venv / LOGS
        logs = [folder / log.name for log in logs]
    written = [log for log in logs if log.exists() and log.stat().st_size]
    if not written:
        where = f"the build {build}" if build else workspace.root
        raise UsageError(
            f"{stage or 'No stage'} has {'no' if stage else 'a'} log in {where}.",
            "Leave out --build for the logs of the last run."
            if build
            else "Run rocmbuild all first, or pass the --work-dir that you built in.",
        )
    log = max(written, key=lambda path: path.stat().st_mtime_ns)
    if call.as_json:
        text = "" if path_only else files.read_end(log).decode(errors="replace")
        call.answer.update(stage=log.stem, path=log, text=text)
    elif path_only:
        show_verbatim(f"{log}\n")
    else:
        with log.open(errors="replace") as stream:
            while text := stream.read(1 << 20) + stream.readline(1 << 20):
                show_verbatim(text)
