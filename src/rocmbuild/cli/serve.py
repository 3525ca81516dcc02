"""`rocmbuild serve`."""

import os
from collections.abc import Mapping
from pathlib import Path

import click
import platformdirs
from msgspec.structs import replace

from rocmbuild.checks import Check, passed
from rocmbuild.cli import choosing
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.credentials import redact
from rocmbuild.engine.cache import claim_cache
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import HostError, UsageError
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.models import checkpoints, lookup, recipes
from rocmbuild.models.recipes import Knowledge, Recipe
from rocmbuild.serving import container, device, flags, kernels, launch, preflight
from rocmbuild.serving import plan as plans
from rocmbuild.serving.command import Command, in_venv, require_vllm
from rocmbuild.serving.plan import Plan
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choose import require_known_targets
from rocmbuild.ui.messages import STYLES, duration, say, show_checks, show_note


@subcommand("serve", ("arch", "venv", "offline", "work-dir", "cache-dir"))
@click.argument("words", nargs=-1, metavar="RECIPE [-- VLLM_FLAGS]")
@click.option("--model", metavar="DIR", help="A folder or an id, in place of the recipe's model.")
@click.option("--host", metavar="ADDRESS", help="Default: 127.0.0.1, for this machine only.")
@click.option("--port", metavar="N", help="Default: 8000.")
@click.option(
    "--container", "image", is_flag=False, flag_value="", metavar="[IMAGE]", help="Run in an image."
)
@click.option("--engine", type=click.Choice(container.ENGINES), help="Default: the one on PATH.")
@click.option("--dry-run", is_flag=True, help="Print the command and its reasons; start nothing.")
@click.option("--list", "list_", is_flag=True, help="Show the recipes.")
@click.option("--force", is_flag=True, help="Go on though a check fails.")
@click.option("--log", type=Path, metavar="FILE", help="Where the server's output goes.")
@click.option("--verbose", is_flag=True, help="Show the server's output too.")
@choosing.build_option
def command(
    call: Call,
    words: tuple[str, ...],
    model: str | None,
    host: str | None,
    port: str | None,
    image: str | None,
    engine: str | None,
    dry_run: bool,
    list_: bool,
    force: bool,
    log: Path | None,
    verbose: bool,
    build: str | None,
) -> int | None:
    """Start vllm serve with the flags and variables for this GPU.

    RECIPE is a recipe's name, a model's id, or a checkpoint's folder.

    \b
    Examples:
      rocmbuild serve minicpm-v-4.6
      rocmbuild serve qwen3.5-9b --model ~/Qwen3.5-9B -- --max-model-len 8192
      rocmbuild serve qwen3.5-4b --arch gfx1151 --container --dry-run
    """
    settings, view = call.settings, HostView()
    known, listed = recipes.knowledge(), recipes.load(settings.recipe)
    if list_:
        _list(call, listed)
        return None
    name, given = (words[0], words[1:]) if words and words[0][:1] != "-" else (None, words)
    if not name and image and image.lower() in listed:  # As in: serve --container RECIPE
        name, image = image, ""
    if not (name := name or model):
        raise UsageError(
            "Name a recipe, a model or a folder.", "rocmbuild serve --list shows some."
        )
    recipe = lookup.find_recipe(name, model, listed)
    if not force:
        checkpoints.require_checkpoint(recipe.model)
    address = [w for pair in (("--host", host), ("--port", port)) if pair[1] for w in pair if w]
    plan = _plan(settings, recipe, known, [*address, *given], view, dry_run)

    if image is None and not engine:
        venv = _environment(call, build, dry_run)
        server = in_venv(plan, venv, settings.cache_dir)
        checks = preflight.fit(plan, known)
        if venv:
            is_own = recipe.name in listed and listed[recipe.name].model == recipe.model
            checks += kernels.checks(plan, venv, recipe.name if is_own else recipe.model)
        if passed(checks):  # This one imports vLLM, which takes a while.
            checks.append(preflight.architecture(plan, venv))
    elif build:
        raise UsageError(
            "--build can't go with a container, which has its own vLLM.", "Leave one out."
        )
    else:
        reference, entry = container.find_image(image or "", known.image)
        engine = engine or next(filter(view.which, container.ENGINES), container.ENGINES[0])
        server = container.run(plan, engine, reference, entry, view)
        checks = [*preflight.fit(plan, known), container.check(reference, entry, plan)]
    checks.append(preflight.exposure(plan, bool(server.env.get("VLLM_API_KEY"))))
    if not dry_run:
        checks.append(preflight.port(plan))
    call.answer.update(
        argv=server.argv, env=server.shown_env, reasons=server.reasons, url=plan.url, checks=checks
    )
    for warning in plan.warnings:
        show_note(Note(warning, warning=True))
    show_checks(checks)
    if not (force or passed(checks)):
        raise _refusal(plan, checks, listed, known)
    if dry_run:
        if not call.as_json:
            _show(server)
        return None
    if engine:  # podman refuses to mount a folder that is missing, and docker makes it as root.
        checkpoints.hub_cache().mkdir(parents=True, exist_ok=True)
    else:
        claim_cache(settings.cache_dir)
    log = log or platformdirs.user_log_path("rocmbuild") / f"serve-{plan.port}.log"
    return _run(call, plan, server, known, log, verbose)


def _list(call: Call, listed: Mapping[str, Recipe]) -> None:
    call.answer["recipes"] = list(listed.values())
    width = max(map(len, listed))
    for recipe in listed.values():
        size = f"{recipe.weights_gb:g} GB" if recipe.weights_gb else ""
        say(f"{size:>8}  {recipe.quantization or '':<5} {recipe.model}", f"{recipe.name:<{width}}")


def _show(server: Command) -> None:
    """The command alone goes to stdout: not every shell takes pasted comments."""
    say()
    for setting, why in server.reasons.items():
        say(why, f"{redact(setting)}  ")
    if server.passed:
        say(", ".join(sorted(server.passed)), "From your environment: ")
    say()
    click.echo(server.for_shell())


def _plan(
    settings: Settings,
    recipe: Recipe,
    known: Knowledge,
    given: list[str],
    view: HostView,
    dry_run: bool,
) -> Plan:
    stacks = catalogue.load(settings)
    require_known_targets(settings.arch, stacks)
    gpu = device.choose(settings.arch, stacks.pins.targets, view)
    if dry_run and not gpu.arch:
        raise UsageError("No AMD GPU was found.", "Name the one to plan for: --arch gfx1151.")
    if settings.offline:
        switch = {"HF_HUB_OFFLINE": "1"}
        why = dict.fromkeys(switch, "you gave --offline")
        recipe = replace(recipe, env=recipe.env | switch, why=recipe.why | why)
    offline = os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    plan = plans.make(recipe, gpu, known, given)
    checkpoint = checkpoints.read(
        recipe.model,
        flags.text(plan.flags, "revision") or "main",
        online=not (dry_run or offline or settings.offline),
        token=plan.secrets.get("HF_TOKEN") or os.environ.get("HF_TOKEN"),
    )
    return plans.sized(plan, checkpoint)


def _environment(call: Call, build: str | None, optional: bool) -> Path | None:
    current = Workspace(call.settings.work_dir).current_link
    if optional and not (build or call.settings.venv or current.exists()):
        return None
    return require_vllm(choosing.environment(call, build))


def _refusal(
    plan: Plan, checks: list[Check], listed: Mapping[str, Recipe], known: Knowledge
) -> HostError:
    failed = [check for check in checks if check.status == "fail"]
    fix = failed[0].fix
    if failed[0].id in ("gpu", "format", "memory"):
        names = preflight.fitting(listed.values(), plan.device, known)
        verdict = "fit this GPU" if plan.device.memory else "this GPU may run, if it has the memory"
        fix += f" Recipes that {verdict}: {', '.join(names) or 'none'}."
    return HostError(
        f"{plan.recipe.name} was not started. {failed[0].detail}", f"{fix} --force tries anyway."
    )


def _run(call: Call, plan: Plan, server: Command, known: Knowledge, log: Path, loud: bool) -> int:
    def ready(seconds: float) -> None:
        call.answer["ready"] = True
        say(f"{plan.url} after {duration(seconds)}. Ctrl-C stops it.", "ready: ", STYLES["ok"])
        say(f"rocmbuild smoke --url {plan.url}", "test it: ")

    call.answer.update(log=log, ready=False)
    say(f"{plan.recipe.model}; its log is {log}", "starting: ")
    watcher = launch.Watcher(
        line=say if loud else lambda line: None,
        step=lambda text, seconds: say(text, f"{duration(seconds):>12}  ", "dim"),
        ready=ready,
    )
    number = launch.run(server, plan.url, log, known.steps, watcher, call.settings.signature)
    say("The server has stopped.")
    return 128 + number
