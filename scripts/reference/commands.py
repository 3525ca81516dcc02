"""Generate docs/reference.md from the commands, the settings and the catalogue."""

import inspect
import re
from collections.abc import Iterable, Iterator

import click

from rocmbuild import errors, settings
from rocmbuild.cli import main
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import StackQuery

_START = """<!-- scripts/make-docs writes this page. -->
# Reference

Every command takes `--config FILE` and `--json`. What you asked to see goes to stdout, and
progress, notes and errors go to stderr. With `--json`, stdout has only the JSON. The
JSON always has `ok`, and after a failure `error{message,fix,excerpt,kind,stage,log,exit_code}`.

The interface that lasts from release to release is the command line, with its settings, JSON and
exit codes, and the function `rocmbuild.kernels.reach.places`. The other Python modules may change.

For completion, add `eval "$(_ROCMBUILD_COMPLETE=bash_source rocmbuild)"` to `~/.bashrc`. zsh takes
`zsh_source`, and fish `_ROCMBUILD_COMPLETE=fish_source rocmbuild | source`. `NO_COLOR` is honoured.
"""
_SETTINGS = """## Settings

Each of these overrides those before it: the default; `PYTORCH_ROCM_ARCH` and `MAX_JOBS`; a key
in `~/.config/rocmbuild/rocmbuild.toml`; a key in `./rocmbuild.toml`; a
variable such as `ROCMBUILD_FLASH_ATTN`; a flag such as `--flash-attn` or `--no-flash-attn`. Paths
in the file start from its folder. The file's `format` is 1, and may be left out.
"""
_FOLDERS = {"work_dir": "~/.local/share/rocmbuild", "cache_dir": "~/.cache/rocmbuild"}


def page() -> str:
    return "\n".join([_START, *_commands(), *_settings(), *_stacks(), *_exit_codes()])


def _table(head: str, rows: Iterable[Iterable[object]]) -> str:
    lines = [head.split(","), ["---"] * len(head.split(",")), *rows]
    return "".join(
        "| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |\n" for line in lines
    )


def _commands() -> Iterator[str]:
    yield "## Commands\n"
    context, shared = click.Context(main), {option.name for option in settings.options()}
    for name in main.list_commands(context):
        command = main.get_command(context, name)
        assert command
        text, _, examples = inspect.cleandoc(command.help or "").partition("\b")
        usage = " ".join(command.collect_usage_pieces(context)[1:])
        yield f"### rocmbuild {name} {usage}".rstrip() + f"\n\n{text.strip()}\n"
        if lines := re.findall(r"(?m)^  (.+)", examples):
            yield "```sh\n" + "\n".join(lines) + "\n```\n"
        options = {p.opts[0][2:]: p for p in command.params if isinstance(p, click.Option)}
        taken = [f"`{key}`" for key in options if key in shared]
        if taken:
            yield f"Settings: {'all' if len(taken) == len(shared) else ', '.join(taken)}.\n"
        if own := [key for key in options if key not in (*shared, "config", "json")]:
            rows = ((f"`{'`, `'.join(options[key].opts)}`", options[key].help) for key in own)
            yield _table("Flag,Meaning", rows)


def _settings() -> Iterator[str]:
    def default(option: settings.Option) -> str:
        value = _FOLDERS.get(option.attribute) or getattr(Settings(), option.attribute)
        return f"`{', '.join(value) if isinstance(value, tuple) else value}`" if value else ""

    yield _SETTINGS
    yield _table(
        "Setting,Meaning,Default",
        ((f"`{o.name}` {o.metavar}".strip(), o.help, default(o)) for o in settings.options()),
    )


def _stacks() -> Iterator[str]:
    known = catalogue.load_catalogue(Settings())
    yield "## vLLM releases\n"
    yield _table(
        "vLLM,torch,Python,Default ROCm for gfx1151",
        (
            (r.version, r.torch, r.python, StackQuery(("gfx1151",), r, known).default().rocm)
            for r in known.releases.values()
        ),
    )
    yield "## Stacks\n"
    yield _table(
        "ROCm,Compiler,torch,Releases,Nightlies,Reported to crash on",
        (
            (
                s.rocm,
                s.compiler,
                ", ".join(s.torch),
                s.index or "",
                s.nightly_index or "",
                ", ".join(s.crashes),
            )
            for s in known.stacks.values()
        ),
    )


def _exit_codes() -> Iterator[str]:
    kinds = errors.RocmbuildError.__subclasses__()
    rows = [(0, "Done."), (1, "A bug in rocmbuild."), *((k.exit_code, k.__doc__) for k in kinds)]
    yield "## Exit codes\n"
    yield _table("Code,Meaning", [*rows, ("128 + N", "Ended by the signal N.")])


if __name__ == "__main__":
    print(page(), end="")
