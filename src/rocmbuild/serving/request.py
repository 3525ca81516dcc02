"""What the user asks of a server, and what is known before it starts: the model, GPU and build."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace
from packaging.version import Version

from rocmbuild.checks import Check, passed
from rocmbuild.errors import UsageError
from rocmbuild.host.view import HostView
from rocmbuild.models import checkpoints, hub, lookup, recipes
from rocmbuild.models.checkpoints import Checkpoint
from rocmbuild.models.recipes import Layer, Recipe, ServingCatalogue, Target
from rocmbuild.models.revisions import Revisions
from rocmbuild.serving import flags, memory, plan, preflight, trust
from rocmbuild.serving.access import Access
from rocmbuild.serving.memory import ServerGpus
from rocmbuild.serving.plan import Plan
from rocmbuild.serving.preflight import installed
from rocmbuild.settings import Settings
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import require_known_targets


class ServerInputs(Struct, frozen=True):
    name: str
    """The recipe's name, or the model's if the recipe is for another model."""
    recipe: Recipe
    device: ServerGpus
    known: ServingCatalogue
    given: tuple[str, ...]
    """The user's own flags for vLLM."""
    venv: Path | None
    target: Target
    checkpoint: Checkpoint | None = None
    access: Access = Access()
    revisions: Revisions | None = None

    def plan(self, tuned: Sequence[Layer] = ()) -> Plan:
        made = plan.make(
            self.recipe, self.device, self.known, self.given, self.target, tuned, self.access
        )
        made = trust.pinned(trust.limited(made), self.revisions) if self.revisions else made
        return plan.sized(made, self.checkpoint)

    def quick_checks(self, plan: Plan) -> list[Check]:
        """Return the checks of the GPU and the build that need no import of vLLM."""
        checks = preflight.fit(plan, self.known)
        if self.venv:
            checks += preflight.kernel_checks(plan, self.venv, self.name)
        return checks

    def checks(self, plan: Plan) -> list[Check]:
        checks = self.quick_checks(plan)
        if passed(checks):
            checks.append(preflight.architecture(plan, self.venv, installed(self.venv, "vllm")))
        return checks


def choose_gpu(settings: Settings, view: HostView) -> ServerGpus:
    stacks = catalogue.load_catalogue(settings)
    require_known_targets(settings.arch, stacks)
    return memory.choose_gpus(settings.arch, stacks.pins.targets, view)


def by_recipe(
    recipe: Recipe,
    listed: Mapping[str, Recipe],
    gpu: ServerGpus,
    venv: Path | None,
    given: Sequence[str] = (),
    vllm: str | None = None,
) -> ServerInputs:
    """Return inputs that use the recipe's estimates. `vllm` is a container image's release."""
    usual = Target(gpu.arch)
    oldest = max(usual.vllm, recipe.oldest_vllm or usual.vllm, key=Version)
    versions = vllm or installed(venv, "vllm") or oldest, installed(venv, "torch") or usual.torch
    target = Target(gpu.arch, *versions)
    name = lookup.name_of(recipe, listed)
    return ServerInputs(name, recipe, gpu, recipes.serving_catalogue(), tuple(given), venv, target)


def with_checkpoint(
    inputs: ServerInputs, *, offline: bool, dry_run: bool, update: bool = False
) -> ServerInputs:
    """Return `inputs` updated from the model's own files. A dry run uses no network."""
    if dry_run and not inputs.device.arch:
        raise UsageError("No AMD GPU was found.", "Name the one to plan for: --arch gfx1151.")
    recipe, online = inputs.recipe, not (dry_run or offline or hub.is_offline())
    if update and not online:
        raise UsageError(
            "--update has to ask the hub for the newest revision.",
            "Leave out --dry-run and --offline, and unset HF_HUB_OFFLINE.",
        )
    inputs = replace(inputs, revisions=Revisions(online=online, update=update))
    if offline:
        switch = {"HF_HUB_OFFLINE": "1"}
        why = dict.fromkeys(switch, "you gave --offline")
        recipe = replace(recipe, env=recipe.env | switch, why=recipe.why | why)
    plan = inputs.plan()
    if not (offline or hub.is_offline()):  # The server would send the token, too.
        endpoint = plan.env["HF_ENDPOINT"].value if "HF_ENDPOINT" in plan.env else None
        hub.refuse_token_in_clear(plan.secrets.get("HF_TOKEN"), endpoint)
    checkpoint = checkpoints.read(
        recipe.model,
        revision(plan),
        online=online,
        token=plan.secrets.get("HF_TOKEN"),
    )
    target = replace(inputs.target, features=checkpoint.features if checkpoint else ())
    return replace(inputs, recipe=recipe, target=target, checkpoint=checkpoint)


def revision(plan: Plan) -> str:
    return flags.text(plan.effective_flags, "revision") or "main"
