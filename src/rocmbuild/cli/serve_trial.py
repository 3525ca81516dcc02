"""`rocmbuild serve --trial`: start a cut-down model with dummy weights, and send it requests."""

import tempfile
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from rocmbuild.checks import Check
from rocmbuild.cli import servers
from rocmbuild.cli import smoke as smoke_command
from rocmbuild.cli.common import Call
from rocmbuild.errors import UsageError
from rocmbuild.models import checkpoints, hub
from rocmbuild.serving import request, trial
from rocmbuild.serving.client import KEY_VARIABLE, Client
from rocmbuild.serving.command import Command
from rocmbuild.serving.plan import Plan, private, with_flags
from rocmbuild.serving.request import ServerInputs
from rocmbuild.serving.server import temporary
from rocmbuild.serving.smoke import Smoke
from rocmbuild.ui.messages import STYLES, say

_ANSWER_TOKENS = 4
_BY_HEADERS = ("gptq", "awq")


def run(
    call: Call,
    setup: ServerInputs,
    plan: Plan,
    command_for: Callable[[Plan], Command],
    log: Path,
    verbose: bool,
    seconds: float,
) -> None:
    model, requests = plan.recipe.model, list[Check]()
    call.answer.update(log=log, ready=False, trial=requests)
    source = Path(model)
    if checkpoints.is_hub_id(model):
        say(f"the configuration and the tokenizer of {model}", "fetching: ")
        token, revision = plan.secrets.get("HF_TOKEN"), request.revision(plan)
        source = hub.download_without_weights(model, revision, token, call.settings.offline)
    with tempfile.TemporaryDirectory(prefix="rocmbuild-trial-") as folder:
        kept, layers = trial.write(source, Path(folder))
        cut = checkpoints.read(folder, "", online=False, token=None)
        if cut and cut.quantization in _BY_HEADERS:
            trial.write_headers(_headers(plan, source), Path(folder))
        plan = replace(private(plan), recipe=replace(plan.recipe, model=folder))
        plan = with_flags(plan, "a trial has no weights", {"load-format": "dummy"})
        server, watcher = command_for(plan), servers.watcher(verbose)
        say(f"{kept} of its {layers} layers, with dummy weights; the log is {log}", "starting: ")
        with temporary(server, plan.url, log, setup.known.steps, watcher, seconds):
            call.answer["ready"] = True
            client = Client(plan.url, seconds, server.env.get(KEY_VARIABLE))
            smoke = Smoke(client, None, None, None, max_tokens=_ANSWER_TOKENS, judge=False)
            smoke_command.run(smoke, requests)
    say(
        f"A cut-down {model} starts here and answers. The trial didn't load the real weights.",
        "passed: ",
        STYLES["ok"],
    )


def _headers(plan: Plan, source: Path) -> dict[str, object]:
    whole = checkpoints.read(str(source), "", online=False, token=None)
    if whole and whole.weights:
        return trial.headers_in(source)
    if not checkpoints.is_hub_id(model := plan.recipe.model):
        raise UsageError(
            f"{model} lacks the weight files that say which of its layers are quantized.",
            "Give the model's id instead.",
        )
    return hub.tensor_headers(model, request.revision(plan), plan.secrets.get("HF_TOKEN"))
