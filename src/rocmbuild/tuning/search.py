"""Choose among the candidates, one group at a time. Each is tried on top of the winners so far."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from rocmbuild.models.recipes import Candidate
from rocmbuild.serving import flags
from rocmbuild.serving.plan import Plan
from rocmbuild.serving.request import ServerInputs
from rocmbuild.tuning.comparison import Baseline
from rocmbuild.tuning.results import Measurement, Row

BASELINE = "untuned"
LEAST_LEAD = 0.03
Measure = Callable[[str, Plan], Measurement]
"""A function that starts a server with the plan and measures it. The name is shown to the user."""


def candidates(inputs: ServerInputs) -> list[Candidate]:
    """Return the candidates for this GPU, release and model.

    A recipe's candidate replaces a built-in candidate of the same name.
    """
    by_name = {one.name: one for one in (*inputs.known.candidate, *inputs.recipe.candidate)}
    return [one for one in by_name.values() if one.applies_to(inputs.target)]


def settings_of(plan: Plan) -> tuple[list[tuple[str, ...]], dict[str, str]]:
    """Return a server's flags and variables, without its address."""
    names = plan.flags.keys() - {"host", "port"}
    if not flags.is_on(plan.flags, "enforce-eager"):  # Graphs are vLLM's default.
        names.discard("enforce-eager")
    switches = {name: str(flags.is_on(plan.flags, name)) for name in names}
    words = [(name, switches[name], *plan.flags[name].values) for name in sorted(names)]
    return words, {name: one.value for name, one in plan.env.items()}


def run(
    inputs: ServerInputs, tried: Sequence[Candidate], measure: Measure, tolerance: float | None
) -> tuple[list[Candidate], list[Row]]:
    """Measure the candidates. Return the winners, and rows for the baseline and each candidate."""
    # Two untuned starts, since both speed and answers vary more between starts than repeats.
    first, second = (measure(name, inputs.plan()) for name in (BASELINE, f"{BASELINE}, again"))
    reference = Baseline(first.answers, second.answers, tolerance)
    best = Row(BASELINE, first.speeds + second.speeds, "what serve uses without tuning")
    winners: list[Candidate] = []
    rows = {BASELINE: best}
    for group in dict.fromkeys(one.group for one in tried):
        before, leader = inputs.plan(winners), None
        for one, plan in _changing(inputs, winners, before, [c for c in tried if c.group == group]):
            row = _judged(one.name, measure(one.name, plan), reference, best)
            rows[one.name] = row
            if row.won:
                if leader:
                    rows[leader.name] = replace(best, won=False, verdict=f"{one.name} is faster")
                leader, best = one, row
        winners += [leader] if leader else []
    return winners, list(rows.values())


def _changing(
    inputs: ServerInputs, winners: list[Candidate], before: Plan, group: list[Candidate]
) -> Iterator[tuple[Candidate, Plan]]:
    """Yield each candidate that changes the server's settings, with its plan.

    This skips a candidate that is already the default, or that the user's flags override.
    """
    for one in group:
        if settings_of(plan := inputs.plan([*winners, one])) != settings_of(before):
            yield one, plan


def _judged(name: str, got: Measurement, reference: Baseline, best: Row) -> Row:
    if got.failure:
        return Row(name, (), f"dropped: {got.failure}")
    if fault := reference.fault_in(got.answers):
        return Row(name, got.speeds, f"dropped: {fault}")
    lead = Row(name, got.speeds, "").median / best.median - 1
    change = f"{lead:+.0%} on {best.name}"
    if lead >= LEAST_LEAD and min(got.speeds) > max(best.speeds):
        return Row(name, got.speeds, f"chosen: {change}", won=True)
    is_slower = max(got.speeds) < min(best.speeds)
    return Row(name, got.speeds, change if is_slower else f"{change}, within the noise")
