"""The command line. Each command is a module here, imported only when it is used."""

import gc
import importlib
import os
import sys

import click

from rocmbuild.process import safe

# Command -> (module, one line of help).
_COMMANDS = {
    "all": ("build", "Build vLLM, check it, and write a wheelhouse."),
    "plan": ("plan", "Show what `all` would do, and why."),
    "builds": ("builds", "List the builds in the work folder, or remove one."),
    "use": ("use", "Make another build the current one."),
    "stage": ("stage", "Run one stage, after the stages it depends on."),
    "bisect": ("bisect", "Find the vLLM commit that broke the build, a check or a command."),
    "verify": ("verify", "Check that a build works: its wheel, libraries, model and GPU kernels."),
    "inspect": ("inspect", "List the GPU code and libraries in any wheel."),
    "doctor": ("doctor", "Check whether this machine can build and serve vLLM."),
    "explain": ("explain", "Find the cause and the fix in a failed build or server log."),
    "install": ("install", "Make an environment from a wheelhouse."),
    "wheelhouse": ("wheelhouse", "List or prune a wheelhouse, or choose its default build."),
    "matrix": ("matrix", "List the CI jobs: one for each ROCm release, GPU and vLLM."),
    "serve": ("serve", "Start vllm serve with the right flags for this GPU."),
    "smoke": ("smoke", "Test a running server."),
    "bench": ("bench", "Measure a running server."),
    "tune": ("tune", "Measure a model's settings on this GPU, and keep the fastest for serve."),
    "env": ("env", "Print the shell lines that activate the current build."),
    "logs": ("logs", "Print a stage's log."),
    "clean": ("clean", "Free disk space."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        # Imports make many objects and no garbage. At the usual threshold, the collector would go
        # through them again and again.
        gc.set_threshold(1_000_000)
        module = importlib.import_module(f"rocmbuild.cli.{_COMMANDS[cmd_name][0]}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except click.ClickException as error:  # Its message may quote any word that was typed.
            raise click.UsageError(
                safe(error.format_message()), getattr(error, "ctx", ctx)
            ) from None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, text) for name, (_, text) in _COMMANDS.items()])


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rocmbuild")
def main() -> None:
    """Build vLLM for AMD ROCm, check the result, and keep the wheels.

    \b
    Examples:
      rocmbuild all --arch gfx1151
      eval "$(rocmbuild env)"
      rocmbuild explain server.log
    """
    # In another locale, Python would read and write other bytes for the same files and names.
    if sys.getfilesystemencoding() != "utf-8":
        os.execv(sys.executable, [sys.executable, "-X", "utf8", *sys.orig_argv[1:]])
