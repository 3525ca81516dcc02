"""`rocmbuild tune`."""

import contextlib
from pathlib import Path

import click

from rocmbuild import files
from rocmbuild.builds import verdict
from rocmbuild.builds.record import now
from rocmbuild.checks import known_faults
from rocmbuild.cli import servers
from rocmbuild.cli.common import Call, build_option, subcommand
from rocmbuild.engine.workspace import Workspace, claim_cache, kernels_of
from rocmbuild.errors import BusyError, CheckError, UsageError, suggest
from rocmbuild.host.view import HostView
from rocmbuild.models import checkpoints, lookup, recipes
from rocmbuild.models.recipes import Candidate
from rocmbuild.serving import flags, guard, preflight
from rocmbuild.serving.client import KEY_VARIABLE, Client
from rocmbuild.serving.command import in_venv, require_vllm
from rocmbuild.serving.plan import Plan, private
from rocmbuild.serving.request import ServerInputs, by_recipe, choose_gpu, with_checkpoint
from rocmbuild.serving.server import temporary
from rocmbuild.serving.verdict import spoiled_by
from rocmbuild.tuning import measurement, results, search
from rocmbuild.tuning.results import Measurement, TuningChoice, TuningLoad
from rocmbuild.ui import plots
from rocmbuild.ui.messages import say, show, show_table

_COUNT = click.IntRange(min=1)


@subcommand("tune", servers.SETTINGS)
@click.argument("words", nargs=-1, metavar="RECIPE [-- VLLM_FLAGS]")
@servers.model_option
@click.option("--only", multiple=True, metavar="NAME", help="Try only this candidate or group.")
@click.option("--input-len", type=_COUNT, default=1024, metavar="N", help="Default: about 1024.")
@click.option("--output-len", type=_COUNT, default=256, metavar="N", help="Default: 256 tokens.")
@click.option("--concurrency", type=_COUNT, default=1, metavar="N", help="Default: 1 request.")
@click.option("--repeats", type=click.IntRange(3), default=5, metavar="N", help="Default: 5.")
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    metavar="X",
    help="The largest allowed change in an answer's log-probabilities. Default: taken from the"
    " noise between two untuned starts.",
)
@click.option(
    "--timeout",
    type=servers.SECONDS,
    default=1800,
    metavar="SECONDS",
    help="How long a start or an answer may take. Default: 1800.",
)
@click.option("--plot", "picture", type=Path, metavar="FILE", help="Where the SVG plot goes.")
@click.option("--again", is_flag=True, help="Repeat earlier measurements.")
@click.option("--dry-run", is_flag=True, help="List the candidates; start nothing.")
@servers.force_option
@build_option
def command(
    call: Call,
    words: tuple[str, ...],
    model: str | None,
    only: tuple[str, ...],
    tolerance: float | None,
    timeout: float,
    picture: Path | None,
    again: bool,
    dry_run: bool,
    force: bool,
    build: str | None,
    **sizes: int,
) -> None:
    """Measure a model's settings on this GPU, and keep the fastest for serve.

    Each candidate is one start of the server, so stop any other server first. If you stop tune,
    the same command resumes where it stopped.

    \b
    Examples:
      rocmbuild tune qwen3.6-27b-4bit
      rocmbuild tune qwen3.6-27b-4bit --input-len 8192 --only attention
    """
    settings, (name, given) = call.settings, servers.split(words)
    if picture and picture.suffix.lower() != ".svg":
        raise UsageError(
            f"The plot is SVG, but {picture} is not an .svg name.", "End its name in .svg."
        )
    listed = recipes.load(settings.recipe)
    recipe = lookup.find_recipe(servers.require_name(name or model), model, listed)
    checkpoints.require_checkpoint(recipe.model)
    venv = require_vllm(call.environment(build)).resolve()
    setup = by_recipe(recipe, listed, choose_gpu(settings, HostView()), venv, given)
    setup = with_checkpoint(setup, offline=settings.offline, dry_run=dry_run)
    load, plan, tried = TuningLoad(**sizes), private(setup.plan()), _chosen(setup, only)
    if 0 < (most := flags.number(plan.flags, "max-model-len")) < load.input_len + load.output_len:
        raise UsageError(
            f"{load.input_len} + {load.output_len} tokens exceed the server's {most:.0f}.",
            "Lower --input-len or --output-len.",
        )
    checks = [*setup.checks(plan), *guard.checks(plan)]
    checks += preflight.free_memory(plan, starts=not dry_run)
    checks = servers.with_verdict(
        call, plan, venv, HostView(), checks, dry_run=dry_run, force=force
    )
    if not force:  # serve would refuse a winner that meets one of the build's known faults.
        known = known_faults(verdict.stored(venv))
        tried = [one for one in tried if not spoiled_by(setup.plan([one]), known)]
    call.answer.update(checks=checks, candidates=tried)
    servers.require_passed(plan, checks, listed, force, setup.target.vllm)
    if dry_run:
        show_table(("Group", "Candidate"), [(one.group, one.name) for one in tried])
        return

    claim_cache(settings.cache_dir, kernels_of(settings.cache_dir, venv))
    file = results.file_for(settings.work_dir, setup)
    ledger = Workspace(settings.work_dir).ledger
    ledger.take(file.with_name(".lock"))
    for suffix in (".json", ".answers", *[".svg"] * (not picture)):
        ledger.claim(file.with_suffix(suffix))
    with _alone(file.with_name(".lock")):
        store = results.TuningStore(settings.work_dir, setup)
        if again:
            store.forget_measurements()
        session = _Session(call, setup, load, timeout, store)
        winners, rows = search.run(setup, tried, session.measure, tolerance)
        store.choose(TuningChoice(now(), tuple(winners), tuple(rows)))
    picture = picture or file.with_suffix(".svg")
    files.write_output(picture, plots.draw_tuning(f"{recipe.model} on {setup.device.arch}", rows))
    call.answer.update(winners=winners, rows=rows, file=file, plot=picture)
    say()
    show_table(("Settings", "Tokens/s", "Range", "Result"), [_cells(row) for row in rows])
    say()
    show(", ".join(one.name for one in winners) or "nothing beats the untuned settings", "Chosen: ")
    say(f"{file}; serve uses it for this GPU, build and model", "Stored: ")
    say(str(picture), "Plot:   ")


def _cells(row: results.Row) -> tuple[str, ...]:
    if not row.speeds:
        return row.name, "", "", row.verdict
    return (
        row.name,
        f"{row.median:.3g}",
        f"{min(row.speeds):.3g}-{max(row.speeds):.3g}",
        row.verdict,
    )


def _chosen(setup: ServerInputs, only: tuple[str, ...]) -> list[Candidate]:
    every = search.candidates(setup)
    wanted = {word for text in only for word in text.lower().replace(",", " ").split()}
    known = dict.fromkeys(word.lower() for one in every for word in (one.group, one.name))
    for word in sorted(wanted - known.keys()):
        raise UsageError(
            f"This GPU, build and model have no candidate {word}.", suggest(word, known)
        )
    return [one for one in every if not wanted or wanted & {one.group.lower(), one.name.lower()}]


def _alone(lock: Path) -> contextlib.ExitStack:
    held = contextlib.ExitStack()
    try:
        held.enter_context(files.locked(lock, wait=False))
    except BlockingIOError:
        raise BusyError("Another rocmbuild tune is measuring.", "Wait for it.") from None
    return held


class _Session:
    """Starts the servers, and stores each measurement as soon as it is made."""

    def __init__(
        self,
        call: Call,
        setup: ServerInputs,
        load: TuningLoad,
        timeout: float,
        store: results.TuningStore,
    ) -> None:
        self._settings, self._setup, self._load = call.settings, setup, load
        self._timeout, self._store = timeout, store

    def measure(self, name: str, plan: Plan) -> Measurement:
        key = self._store.key(name, search.settings_of(plan), self._load)
        if kept := self._store.measurement(key, self._timeout):
            say(f"{name}, from the earlier run", "measured: ")
            return kept
        log = servers.log_file(f"tune-{key}")
        servers.pin_revisions(self._setup)
        say(f"{name}; its log is {log}", "measuring: ")
        try:
            found = self._start_and_measure(private(plan), log)
        except CheckError as error:
            if name.startswith(search.BASELINE):
                raise
            say(f"{error.message} {error.excerpt}".strip(), "dropped: ", "yellow")
            found = Measurement(failure=error.message, timeout=self._timeout)
        self._store.add(key, found)
        return found

    def _start_and_measure(self, plan: Plan, log: Path) -> Measurement:
        setup, settings, timeout = self._setup, self._settings, self._timeout
        server, watcher = in_venv(plan, setup.venv, settings.cache_dir), servers.watcher(False)
        steps = setup.known.steps
        with temporary(server, plan.url, log, steps, watcher, timeout):
            client = Client(plan.url, timeout, server.env.get(KEY_VARIABLE))
            return measurement.measure(client, self._load)
