"""`rocmbuild all`."""

import click

from rocmbuild.cli.common import BUILD_SETTINGS, Call, subcommand


@subcommand("all", BUILD_SETTINGS)
@click.option(
    "--name", metavar="NAME", help="Keep the build under this name, and don't make it current."
)
@click.option("--force", is_flag=True, help="Make the build current even if it fails a check.")
def command(call: Call, name: str | None, force: bool) -> None:
    """Build vLLM, check it, and write a wheelhouse. Stages that are up to date are skipped.

    \b
    Examples:
      rocmbuild all
      rocmbuild all --arch gfx1150,gfx1151 --flash-attn --bundle
      rocmbuild all --name my-patch --patch fix.patch
      rocmbuild all --vllm ~/src/vllm --editable
    """
    from rocmbuild.cli.running import run_stages  # Imported late, so that --help is quick.

    run_stages(call, "wheelhouse", force=False, name=name, despite_failure=force)
