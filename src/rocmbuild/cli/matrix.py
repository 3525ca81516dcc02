"""`rocmbuild matrix`."""

import click

from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import UsageError, suggest
from rocmbuild.sources import naming
from rocmbuild.stacks import catalogue, matrix
from rocmbuild.stacks.matrix import MatrixSource
from rocmbuild.ui.messages import show_table

_NEWEST = ("latest", "main")


@subcommand("matrix", ("rocm", "arch", "vllm"))
@click.option(
    "--also",
    metavar="SOURCE",
    multiple=True,
    help="Add the jobs of another vLLM: a release of the catalogue, latest or main.",
)
@click.option("--sdk-only", is_flag=True, help="Leave out the stacks that need a system ROCm.")
def command(call: Call, also: tuple[str, ...], sdk_only: bool) -> None:
    """List the CI jobs: one for each ROCm release, GPU and vLLM. --rocm and --arch filter.

    The targets come from the catalogue, not from this machine. A job that is known to fail is left
    out unless --rocm names its release. This uses no network, so latest is the catalogue's newest
    release, and main is assumed to need the same torch.

    \b
    Examples:
      rocmbuild matrix
      rocmbuild matrix --arch gfx942 --json
      rocmbuild matrix --also latest --also main
    """
    call.answer["include"] = []
    settings = call.settings
    archs = settings.arch if "arch" in settings.given else ()
    known = catalogue.load_catalogue(settings)
    facts = naming.origin(settings, known).facts
    is_named = "vllm" in settings.given or settings.lock
    facts = facts or (known.newest if settings.vllm in _NEWEST else None)
    sources = {"": MatrixSource("", facts, "" if is_named else settings.vllm)}
    for name in (text.strip().lower().removeprefix("v") for text in also):
        if not (row := known.newest if name in _NEWEST else known.releases.get(name)):
            raise UsageError(
                f"--also {name} is not known.", suggest(name, (*_NEWEST, *known.releases))
            )
        vllm = name if name == "main" else row.version
        sources[vllm] = MatrixSource(vllm, row, vllm)
    cells, left_out = matrix.cells(
        known, [*sources.values()], settings.rocm, archs, sdk_only=sdk_only
    )
    call.answer.update(include=cells, left_out=left_out)
    if call.as_json:
        return
    rows = []
    for cell in cells:
        system = f"system ROCm, as in {cell.image}" if cell.image else "system ROCm"
        where = "AMD's pip SDK" if cell.compiler == "sdk" else system
        rows.append((cell.name, "; ".join(filter(None, (where, cell.warning)))))
    rows += [(absent.name, f"left out: {absent.reason}") for absent in left_out]
    show_table((), rows, styles=["bold"] * len(cells) + ["dim"] * len(left_out))
