"""`rocmbuild stage`."""

import click
from msgspec.structs import replace

from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand
from rocmbuild.cli.running import run_stages
from rocmbuild.pipeline import run


@subcommand("stage", BUILD_SETTINGS)
@click.argument("name", type=click.Choice(run.STAGE_NAMES, case_sensitive=False), metavar="NAME")
@click.option("--force", is_flag=True, help="Rerun the stage, reusing none of its earlier work.")
def command(call: Call, name: str, force: bool) -> None:
    """Run the stage NAME, after the stages it depends on. `rocmbuild plan` lists the stages.

    \b
    Examples:
      rocmbuild stage canary --arch gfx1151
      rocmbuild stage vllm --force
    """
    if name == "flash-attn":
        call.settings = replace(call.settings, flash_attn=True)
    run_stages(call, name, force=force)
