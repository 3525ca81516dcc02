"""Check that a build has the kernels for the model to be served."""

import shlex
from pathlib import Path

from rocmbuild.builds.record import read
from rocmbuild.checks import Check
from rocmbuild.kernels import families
from rocmbuild.serving.flags import text
from rocmbuild.serving.plan import Plan
from rocmbuild.wheels import kernels
from rocmbuild.wheels.kernels import Kernels, Model


def checks(plan: Plan, venv: Path, name: str) -> list[Check]:
    """Check that the build has the model's kernels. A build for every model needs no check.

    `name` is the model's name as --only-for takes it.
    """
    info = next(venv.glob("lib/*/site-packages/vllm-*.dist-info"), None)
    built = kernels.installed(info) if info else Kernels()
    flags = {one: text(plan.all_flags, one) for one in families.FLAGS}
    model = families.describe(name, plan.checkpoint, flags)
    found = [_only_for(model, plan, built, venv)] if built.only_for else []
    missing = [shape for shape in model.shapes if shape in built.missing_shapes]
    if missing and plan.device.arch == "gfx1151" and all(one.status == "ok" for one in found):
        detail = (
            f"This build lacks gfx1151's own attention for {missing[0]}, so"
            " --attention-backend ROCM_RDNA_ATTN would use Triton's kernels."
        )
        fix = f"To compile only those kernels, run {_adding(venv, 'attention-for', name)}."
        found.append(Check("attention", "warn", detail, fix))
    return found


def _only_for(model: Model, plan: Plan, built: Kernels, venv: Path) -> Check:
    only = f"This build has only the kernels for {', '.join(one.name for one in built.only_for)}"
    bare = families.describe(model.name, plan.checkpoint, {})
    is_covered = any(
        model.name == one.name
        or (
            (model.architectures, model.shapes) == (one.architectures, one.shapes)
            and {*bare.traits} <= {*one.traits}
        )
        for one in built.only_for
    )
    if not is_covered:
        fix = f"To add this model, run {_adding(venv, 'only-for', model.name)}."
        return Check("kernels", "fail", f"{only}.", fix)
    left_out = families.unused_by(built.only_for)
    if wanted := [one.kernels for one in left_out if {*one.needed_for} & {*model.traits}]:
        fix = "Put your flags in a [[recipe]] and name it in --only-for, or drop --only-for."
        return Check("kernels", "fail", f"{only}, and lacks {' and '.join(wanted)}.", fix)
    return Check("kernels", "ok", f"{only}.")


def _adding(venv: Path, setting: str, name: str) -> str:
    """Return the command that made the build, with `name` added to a list of models."""
    record = read(venv)
    words = list(record.flags) if record else []
    # These settings may have come from a lock, or the build from a wheelhouse.
    for one in ("vllm", "without", "only-for", "attention-for"):
        value = record.settings.get(one) if record and f"--{one}" not in words else None
        items = value if isinstance(value, list) else [value] if isinstance(value, str) else []
        words += [word for item in items for word in (f"--{one}", item)]
    return f"`{shlex.join(['rocmbuild', 'all', *words, f'--{setting}', name])}`"
