"""`rocmbuild bench`."""

import re
from collections.abc import Sequence
from pathlib import Path

import click
import msgspec

from rocmbuild import files
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.cli.smoke import KEY_OVER_HTTP
from rocmbuild.errors import CheckError, UsageError
from rocmbuild.events import Note
from rocmbuild.serving import bench, flags
from rocmbuild.serving.bench import FIGURES, BenchLoad, BenchResult, Run
from rocmbuild.serving.client import DEFAULT_URL, Client
from rocmbuild.serving.command import require_vllm
from rocmbuild.ui.messages import say, show, show_note, show_table
from rocmbuild.ui.plots import draw_bench

_COUNT = click.IntRange(min=1)
_FILE = click.Path(dir_okay=False, path_type=Path)


@subcommand("bench", ("venv", "work-dir"))
@click.argument("extra", nargs=-1, metavar="[-- VLLM_FLAGS]")
@click.option("--url", default=DEFAULT_URL, metavar="URL", show_default=True, help="The server.")
@click.option("--model", metavar="NAME", help="Default: the server's first model.")
@click.option(
    "--concurrency",
    default="1,2,4,8",
    metavar="N,N",
    show_default=True,
    help="Concurrent requests.",
)
@click.option("--input-len", type=_COUNT, default=1024, metavar="N", help="Default: 1024 tokens.")
@click.option("--output-len", type=_COUNT, default=128, metavar="N", help="Default: 128 tokens.")
@click.option("--prompts", type=_COUNT, metavar="N", help="Default: 4 x concurrency, at least 16.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86400, min_open=True),
    default=900,
    metavar="SECONDS",
    help="How long an answer may take, on average. Default: 900.",
)
@click.option("--key-over-http", is_flag=True, help=KEY_OVER_HTTP)
@click.option("--save", type=_FILE, help="Save the results as JSON.")
@click.option("--plot", type=_FILE, help="Plot the results as SVG.")
@click.option("--compare", type=_FILE, nargs=2, metavar="OLD NEW", help="Compare two saved runs.")
def command(
    call: Call,
    extra: tuple[str, ...],
    url: str,
    model: str | None,
    concurrency: str,
    input_len: int,
    output_len: int,
    prompts: int | None,
    timeout: float,
    key_over_http: bool,
    save: Path | None,
    plot: Path | None,
    compare: tuple[Path, Path] | None,
) -> None:
    """Measure a running server with vllm bench serve, at each concurrency.

    An API key is taken from VLLM_API_KEY.

    \b
    Examples:
      rocmbuild bench --save before.json --plot before.svg
      rocmbuild bench --concurrency 1,16 --input-len 8192 --output-len 1024
      rocmbuild bench --compare before.json after.json
    """
    runs: list[Run] = []
    call.answer["runs"] = runs
    if plot and plot.suffix.lower() != ".svg":
        raise UsageError(
            f"The plot is SVG, but {plot} is not an .svg name.", "End its name in .svg."
        )
    if compare:
        if save:
            raise UsageError("--compare measures nothing to --save.", "Use --json or --plot.")
        _compare(call, compare, plot)
        return
    flags.parse(extra, "")
    levels, load = _levels(concurrency), BenchLoad(input_len, output_len, prompts, extra)
    if prompts and prompts < levels[-1]:
        raise UsageError(
            f"{prompts} prompts are too few for a concurrency of {levels[-1]}.", "Raise --prompts."
        )
    venv = require_vllm(call.environment(None))
    client = Client(url, timeout, key_over_http=key_over_http)
    served = client.model(model)
    if served.max_model_len and input_len + output_len > served.max_model_len:
        raise UsageError(
            f"{input_len} + {output_len} tokens exceed the server's {served.max_model_len}.",
            "Lower --input-len or --output-len, or serve with a larger -- --max-model-len.",
        )
    say(f"Measuring {served.id}: {input_len} tokens in, {output_len} out.")
    bench.warm_up(client, served, load)
    headings = ("Concurrency", *FIGURES.values(), "First token p99", "Failed requests")
    show_table(headings, [])
    for level in levels:
        runs.append(run := bench.measure(venv, client, served, load, level))
        figures = [*(getattr(run, name) for name in FIGURES), run.ttft_p99_ms]
        row = (str(level), *map(_number, figures), str(run.failed))
        show_table((), [row], least=[*map(len, headings[:-1])])
        # Save after each level, so that nothing is lost if the server dies at the next level.
        report = bench.report(served, load, runs)
        call.answer |= msgspec.structs.asdict(report)
        is_last = level == levels[-1]  # A stream can't be rewritten, so it gets only the whole.
        now = (to if to and (is_last or not files.is_stream(to)) else None for to in (save, plot))
        _keep([(served.id, report)], *now)
    if failed := sum(run.failed for run in runs):
        raise CheckError(
            f"{failed} requests failed, and the figures leave them out.",
            "Run rocmbuild explain on the server's log.",
        )


def _levels(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(re.fullmatch(r"[1-9][0-9]{0,5}", word) for word in words):
        raise UsageError(f"--concurrency {text} is not a list of counts.", "Write it as 1,2,4,8.")
    return sorted(set(map(int, words)))


def _compare(call: Call, paths: tuple[Path, Path], plot: Path | None) -> None:
    old, new = map(bench.read, paths)
    changes = bench.compare(old, new)
    call.answer.update(runs=new.runs, old=old, new=new, changes=changes)
    named = [(f"{path}: {one.model}", one) for path, one in zip(paths, (old, new), strict=True)]
    for label, (name, report) in zip(("old: ", "new: "), named, strict=True):
        show(f"{name}, {report.date}", label)
    if old.load != new.load:
        show_note(Note("The two runs had different loads.", warning=True))
    if any(run.failed for run in (*old.runs, *new.runs)):
        show_note(Note("Some requests failed, and the figures leave them out.", warning=True))
    before, after = ({run.concurrency: run for run in one.runs} for one in (old, new))
    rows = []
    for change in changes:
        cells = []
        for name in FIGURES:
            values = (_number(getattr(runs[change.concurrency], name)) for runs in (before, after))
            percent = getattr(change, name)
            cells.append(" > ".join(values) + ("" if percent is None else f" ({percent:+.1f}%)"))
        rows.append((str(change.concurrency), *cells))
    show_table(("Concurrency", *FIGURES.values()), rows)
    _keep(named, None, plot)


def _keep(named: Sequence[tuple[str, BenchResult]], save: Path | None, plot: Path | None) -> None:
    if save:
        files.write_output(save, files.to_json_text(named[0][1]))
    if plot:
        files.write_output(plot, draw_bench(named))


def _number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
