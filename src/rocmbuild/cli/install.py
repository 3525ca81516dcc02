"""`rocmbuild install`."""

from pathlib import Path

import click
from msgspec.structs import replace

from rocmbuild import files
from rocmbuild.cli import verify
from rocmbuild.cli.common import Call, subcommand
from rocmbuild.engine.cleaning import claim_cache
from rocmbuild.engine.runner import Runner
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import UsageError
from rocmbuild.host.gpus import find_gpus
from rocmbuild.host.view import HostView
from rocmbuild.settings import Settings
from rocmbuild.sources import pins
from rocmbuild.sources.pins import Pin
from rocmbuild.sources.supply import Supply
from rocmbuild.sources.uv import Python
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choose import require_known_targets
from rocmbuild.ui import live, messages, summary
from rocmbuild.verify import gpu, ladder
from rocmbuild.wheelhouse import choose, environment, official
from rocmbuild.wheelhouse.manifest import Wheelhouse

_SETTINGS = (
    *("venv", "arch", "python", "check-model", "skip-gpu-test", "offline", "torch-index"),
    *("vllm", "with", "work-dir", "cache-dir"),
)


@subcommand("install", _SETTINGS)
@click.argument("wheelhouse", type=Path, required=False)
@click.option("--build", "name", metavar="NAME", help="Default: the last that suits this machine.")
@click.option("--official", "published", is_flag=True, help="vLLM's own ROCm wheel, unpatched.")
def command(call: Call, wheelhouse: Path | None, name: str | None, published: bool) -> None:
    """Make an environment from WHEELHOUSE, and verify it. Needs no ROCm compiler.

    It becomes the current build, unless --venv names a new folder for it.

    \b
    Examples:
      rocmbuild install /mnt/share/wheelhouse --venv ~/vllm-env
      rocmbuild install --official
    """
    call.answer.update(venv=None, checks=[])
    if published == bool(wheelhouse):
        raise UsageError("Name either a WHEELHOUSE or --official.", "See rocmbuild install --help.")
    settings, workspace = call.settings, Workspace(call.settings.work_dir)
    require_known_targets(settings.arch, catalogue.load(settings))
    gpu.skipped(settings.skip_gpu_test)  # A misspelt name fails now, and not after the install.
    claim_cache(settings.cache_dir)
    with workspace.locked(), workspace.scratch("install") as scratch:
        with (
            live.watching() as show,
            Runner(workspace, show, settings.signature).logged("install") as task,
        ):
            supply = Supply(task, settings, scratch)
            if wheelhouse:
                house = Wheelhouse(wheelhouse.expanduser().resolve())
                supply, python, packages = _from_wheelhouse(settings, supply, house, name)
            else:
                python, known = supply.uv.find_python(settings.python), catalogue.load(settings)
                packages = official.resolve(
                    supply, python, known.release(settings.vllm), known, settings.with_
                )
            venv = settings.venv or environment.place(
                workspace, files.digest([python, pins.identities(packages)])
            )
            task.note(f"Installing {len(packages)} packages into {venv}.")
            if not (settings.venv and environment.is_there(venv, packages)):
                environment.make(supply, python, venv, packages)
            if wheel := next(pin.path for pin in packages if pin.name == "vllm"):
                files.point(venv / environment.WHEEL_LINK, wheel)
        messages.say("Verifying it.")
        checks, log = verify.climb(call, venv)
        if ladder.is_usable(checks):
            if not settings.venv:
                files.point(workspace.current_link, venv)
            summary.show_result(None, venv, checks)
        else:
            summary.show_proof(checks)
    verify.require_passed(checks, log)


def _from_wheelhouse(
    settings: Settings, supply: Supply, house: Wheelhouse, name: str | None
) -> tuple[Supply, Python, list[Pin]]:
    asked = supply.uv.find_python(settings.python) if "python" in settings.given else None
    gpus = settings.arch or [found.arch for found in find_gpus(HostView())]
    build = choose.build_for(house, choose.Machine(gpus, asked.version if asked else None), name)
    supply.uv.task.note(f"Taking the build {build.name}.")
    packages = choose.packages_of(house, build)
    python = asked or supply.uv.find_python(build.python)
    if build.bundled:
        supply = Supply(supply.uv.task, replace(settings, offline=True), supply.uv.scratch)
    return supply, python, packages
