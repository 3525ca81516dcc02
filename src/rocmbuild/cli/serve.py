"""`rocmbuild serve`."""

import os
from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild.cli import serve_list, serve_service, serve_trial, servers
from rocmbuild.cli.common import Call, build_option, subcommand
from rocmbuild.credentials import SET_ASIDE, restored
from rocmbuild.engine.workspace import Workspace, claim_cache, kernels_of
from rocmbuild.errors import ShellCommand, UsageError
from rocmbuild.events import Note
from rocmbuild.host.view import HostView
from rocmbuild.models import checkpoints, hub, lookup, recipes
from rocmbuild.models.recipes import Candidate
from rocmbuild.serving import access, flags, guard, preflight, service
from rocmbuild.serving import command as container
from rocmbuild.serving.command import Command, in_venv, require_vllm
from rocmbuild.serving.plan import Plan, private
from rocmbuild.serving.request import ServerInputs, by_recipe, choose_gpu, with_checkpoint
from rocmbuild.serving.server import run
from rocmbuild.tuning import results
from rocmbuild.ui.messages import STYLES, duration, say, show_note, show_verbatim


@subcommand("serve", servers.SETTINGS)
@click.argument("words", nargs=-1, metavar="RECIPE [-- VLLM_FLAGS]")
@servers.model_option
@click.option("--host", metavar="ADDRESS", help="Default: 127.0.0.1, for this machine only.")
@click.option("--port", metavar="N", help="Default: 8000.")
@click.option("--no-key", is_flag=True, help="Listen beyond loopback with no key, behind a proxy.")
@click.option(
    "--allow-host", multiple=True, metavar="NAME", help="With no key, answer to this name too."
)
@click.option(
    "--allow-origin", multiple=True, metavar="URL", help="Let this site's pages call the server."
)
@click.option(
    "--allow-media", multiple=True, metavar="HOST", help="Fetch media from this host, or any: '*'."
)
@click.option("--usage-stats", is_flag=True, help="Let vLLM send statistics to its makers.")
@click.option("--update", is_flag=True, help="Move the model to its newest revision on the hub.")
@click.option(
    "--container", "image", is_flag=False, flag_value="", metavar="[IMAGE]", help="Run in an image."
)
@click.option("--engine", type=click.Choice(container.ENGINES), help="Default: the engine on PATH.")
@click.option("--dry-run", is_flag=True, help="Print the command and its reasons; start nothing.")
@click.option("--list", "list_", is_flag=True, help="Show the recipes, and which fit here.")
@click.option("--trial", is_flag=True, help="Test that the model starts, without its weights.")
@click.option(
    "--timeout",
    type=servers.SECONDS,
    default=1800,
    metavar="SECONDS",
    help="How long a trial's start or answer may take. Default: 1800.",
)
@click.option(
    "--service", "as_service", is_flag=True, help="Install and start a systemd user unit."
)
@click.option("--remove-service", is_flag=True, help="Stop and remove the systemd unit.")
@click.option("--untuned", is_flag=True, help="Leave out the settings that tune chose.")
@servers.force_option
@click.option("--log", type=Path, metavar="FILE", help="Where the server's output goes.")
@click.option("--verbose", is_flag=True, help="Show the server's output too.")
@build_option
def command(
    call: Call,
    words: tuple[str, ...],
    model: str | None,
    host: str | None,
    port: str | None,
    no_key: bool,
    allow_host: tuple[str, ...],
    allow_origin: tuple[str, ...],
    allow_media: tuple[str, ...],
    usage_stats: bool,
    update: bool,
    image: str | None,
    engine: str | None,
    dry_run: bool,
    list_: bool,
    trial: bool,
    timeout: float,
    as_service: bool,
    remove_service: bool,
    untuned: bool,
    force: bool,
    log: Path | None,
    verbose: bool,
    build: str | None,
) -> int | None:
    """Start vllm serve with the flags and variables for this GPU.

    RECIPE is a recipe's name, a model's id, or a checkpoint's folder. A build that failed a check
    is refused. One that is new to this GPU, driver or firmware is checked first.

    \b
    Examples:
      rocmbuild serve minicpm-v-4.6
      rocmbuild serve qwen3.6-27b-4bit --trial
      rocmbuild serve qwen3.6-27b-4bit --service
      rocmbuild serve qwen3.5-9b --model ~/Qwen3.5-9B -- --max-model-len 8192
      rocmbuild serve qwen3.5-4b --arch gfx1151 --container --dry-run
    """
    settings, view, listed = call.settings, HostView(), recipes.load(call.settings.recipe)
    if trial + as_service + remove_service > 1 or (trial and dry_run):
        raise UsageError(
            "--trial, --service and --remove-service exclude each other, as do "
            "--trial and --dry-run.",
            "Give one at a time.",
        )
    if list_:
        gpu = choose_gpu(settings, view)
        serve_list.show(call, listed, gpu, _environment(call, build, optional=True))
        return None
    name, given = servers.split(restored(words, os.environ.get(SET_ASIDE, "")))
    if not name and image and image.lower() in listed:  # As in: serve --container RECIPE
        name, image = image, ""
    name = servers.require_name(name or model)
    unit = service.named(name)
    if remove_service:
        serve_service.remove(call, unit, dry_run)
        return None

    recipe = lookup.find_recipe(name, model, listed)
    if not force:
        checkpoints.require_checkpoint(recipe.model)
    if in_container := image is not None or bool(engine):
        if build:
            raise UsageError(
                "--build can't go with a container, which has its own vLLM.", "Leave one out."
            )
        reference, entry = container.find_image(image or "", recipes.serving_catalogue().image)
        engine = engine or next(filter(view.which, container.ENGINES), container.ENGINES[0])
    venv = None if in_container else _environment(call, build, optional=dry_run)
    address = [w for pair in (("--host", host), ("--port", port)) if pair[1] for w in pair if w]
    release = container.release_of(reference, entry) if in_container else None
    gpu = choose_gpu(settings, view)
    setup = by_recipe(recipe, listed, gpu, venv, [*address, *given], release)
    opened = access.Access(
        no_key,
        access.hosts("--allow-host", allow_host),
        access.origins("--allow-origin", allow_origin),
        access.hosts("--allow-media", allow_media, wildcard=True),
        usage_stats,
        unit.key() if as_service else "",
    )
    setup = replace(setup, access=opened)
    setup = with_checkpoint(setup, offline=settings.offline, dry_run=dry_run, update=update)
    plan = setup.plan([] if untuned or not venv else _tuned(call, setup))

    def command_for(plan: Plan) -> Command:
        if engine:
            return container.in_container(plan, engine, reference, view)
        return in_venv(plan, venv, settings.cache_dir)

    server = command_for(plan)
    if in_container:
        checks = [*setup.quick_checks(plan), container.check_image(reference, entry, plan)]
    else:
        checks = setup.checks(plan)
    checks += guard.checks(private(plan) if trial else plan, in_container=in_container)
    starts = not (dry_run or (as_service and unit.is_active()))
    # A trial loads no weights, so their files may be missing.
    checks = [check for check in checks if not (trial and check.id == "files")]
    checks += preflight.free_memory(plan, starts=starts)
    if starts and not (trial or plan.is_headless):
        checks.append(preflight.port(plan))
    if venv:
        checks = servers.with_verdict(call, plan, venv, view, checks, dry_run=dry_run, force=force)
    call.answer.update(
        argv=server.argv, env=server.shown_env, reasons=server.reasons, url=plan.url, checks=checks
    )
    servers.require_passed(plan, checks, listed, force, setup.target.vllm)

    if not (dry_run or (trial and update)):
        servers.pin_revisions(setup)
    log = log or servers.log_file("trial" if trial else f"serve-{plan.port}")
    if as_service:
        follows = not (in_container or settings.venv) and build in (None, "current")
        serve_service.install(call, unit, name, given, plan, image, follows, log, view)
    elif dry_run:
        _show(server, call.as_json)
    else:
        if engine:  # podman refuses to mount a folder that is missing, and docker makes it as root.
            hub.cache().mkdir(parents=True, exist_ok=True)
        else:
            claim_cache(settings.cache_dir, kernels_of(settings.cache_dir, venv))
        if not trial:
            return _run(call, setup, plan, server, log, verbose)
        serve_trial.run(call, setup, plan, command_for, log, verbose, timeout)
    return None


def _environment(call: Call, build: str | None, *, optional: bool) -> Path | None:
    current = Workspace(call.settings.work_dir).current_link
    if optional and not (build or call.settings.venv or current.exists()):
        return None
    return require_vllm(call.environment(build))


def _tuned(call: Call, setup: ServerInputs) -> tuple[Candidate, ...]:
    if not (choice := results.read(call.settings.work_dir, setup).choice):
        return ()
    call.answer["tuned"] = names = [one.name for one in choice.winners]
    chosen = f"{', '.join(names)}; --untuned leaves that out" if names else "the usual settings"
    show_note(Note(f"For this GPU, build and model, tune on {choice.date[:10]} chose {chosen}."))
    return choice.winners


def _show(server: Command, as_json: bool) -> None:
    """Print the server command and the reasons for its settings.

    Only the command goes to stdout, because not every shell accepts pasted comments.
    """
    if as_json:
        return
    say()
    for setting, why in server.reasons.items():
        say(label=setting)
        say(f"    {why}")
    if server.passed:
        say(", ".join(sorted(server.passed)), "From your environment: ")
    say()
    show_verbatim(f"{server.for_shell()}\n")


def _run(
    call: Call, setup: ServerInputs, plan: Plan, server: Command, log: Path, verbose: bool
) -> int:
    def ready(seconds: float) -> None:
        call.answer["ready"] = True
        say(f"{plan.url} after {duration(seconds)}. Ctrl-C stops it.", "ready: ", STYLES["ok"])
        say(ShellCommand(f"rocmbuild smoke --url {plan.url}"), "test it: ")

    call.answer.update(log=log, ready=False)
    say(f"{plan.recipe.model}; its log is {log}", "starting: ")
    if plan.is_headless:
        first = flags.text(plan.flags, "master-addr")
        say(f"This machine has no API. The server on {first} says when the model is ready.")
    url, watcher = None if plan.is_headless else plan.url, servers.watcher(verbose, ready)
    number = run(server, url, log, setup.known.steps, watcher)
    say("The server has stopped.")
    return 128 + number
