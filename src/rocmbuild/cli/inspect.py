"""`rocmbuild inspect`."""

from pathlib import Path

import click

from rocmbuild.cli.common import Call, subcommand
from rocmbuild.errors import CheckError
from rocmbuild.stacks import catalogue
from rocmbuild.stacks.choice import require_known_targets
from rocmbuild.ui.messages import show, show_checks, show_table
from rocmbuild.verify.wheel import judge_contents
from rocmbuild.wheels import contents
from rocmbuild.wheels.contents import Library
from rocmbuild.wheels.metadata import Label


@subcommand("inspect", ("arch",))
@click.argument("wheel", type=Path)
def command(call: Call, wheel: Path) -> int:
    """List the GPU code and the libraries in any WHEEL. Needs no ROCm.

    With --arch, it fails unless the wheel has code for that GPU.

    \b
    Example:
      rocmbuild inspect wheelhouse/vllm-*.whl --arch gfx1151
    """
    known = catalogue.load_catalogue(call.settings)
    archs = call.settings.arch if "arch" in call.settings.given else ()
    require_known_targets(archs, known)
    found = contents.of_wheel(wheel)
    label = Label.of(found.version)
    release = known.matching(found.version) if found.name == "vllm" else None
    check = judge_contents(found, archs or (label.archs if label else ()), release)
    call.answer.update(
        name=found.name, version=found.version, libraries=found.libraries, checks=[check]
    )
    if not call.as_json:
        show(found.version, f"{found.name} ")
        for library in found.libraries:
            _show(library)
        show_checks([check], show)
    return CheckError.exit_code if check.status == "fail" else 0


def _show(library: Library) -> None:
    code = [f"{arch} ({count} kernels)" for arch, count in library.kernels_by_arch.items()]
    code += ["CUDA"] * library.cuda + ["in separate .kpack files"] * library.external_code
    show(label=library.path)
    facts = {"GPU code": code, "needs": library.needed, "RUNPATH": library.runpath}
    rows = [(f"    {title}", ", ".join(values) or "none") for title, values in facts.items()]
    show_table((), rows, styles=["dim"] * len(rows))
