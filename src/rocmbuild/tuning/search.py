"""Choose among the candidates, one group at a time. Each is tried on top of the winners so far."""

import math
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from rocmbuild.errors import CheckError
from rocmbuild.models.recipes import Candidate
from rocmbuild.serving import flags
from rocmbuild.serving.plan import Plan
from rocmbuild.serving.setup import Setup
from rocmbuild.tuning.measuring import difference
from rocmbuild.tuning.results import Measurement, Row

BASELINE = "untuned"
LEAST_LEAD = 0.03
Measure = Callable[[str, Plan], Measurement]
"""A function that starts a server with the plan and measures it. The name is shown to the user."""


def candidates(setup: Setup) -> list[Candidate]:
    """Return the candidates for this GPU, release and model.

    A recipe's candidate replaces a built-in candidate of the same name.
    """
    by_name = {one.name: one for one in (*setup.known.candidate, *setup.recipe.candidate)}
    return [one for one in by_name.values() if one.applies_to(setup.target)]


def settings_of(plan: Plan) -> tuple[list[tuple[str, ...]], dict[str, str]]:
    """Return a server's flags and variables, without its address."""
    names = plan.flags.keys() - {"host", "port"}
    if not flags.is_on(plan.flags, "enforce-eager"):  # Graphs are vLLM's default.
        names.discard("enforce-eager")
    switches = {name: str(flags.is_on(plan.flags, name)) for name in names}
    words = [(name, switches[name], *plan.flags[name].values) for name in sorted(names)]
    return words, {name: one.value for name, one in plan.env.items()}


def run(
    setup: Setup, tried: Sequence[Candidate], measure: Measure, tolerance: float
) -> tuple[list[Candidate], list[Row]]:
    """Measure the candidates. Return the winners, and rows for the baseline and each candidate."""
    baseline, best = _baseline(setup.plan(), measure, tolerance)
    winners: list[Candidate] = []
    rows = {BASELINE: best}
    for group in dict.fromkeys(one.group for one in tried):
        before, leader = setup.plan(winners), None
        for one, plan in _changing(setup, winners, before, [c for c in tried if c.group == group]):
            row = _judged(one.name, measure(one.name, plan), baseline, best, tolerance)
            rows[one.name] = row
            if row.won:
                if leader:
                    rows[leader.name] = replace(best, won=False, verdict=f"{one.name} is faster")
                leader, best = one, row
        winners += [leader] if leader else []
    return winners, list(rows.values())


def _baseline(plan: Plan, measure: Measure, tolerance: float) -> tuple[Measurement, Row]:
    """Measure the untuned server twice, since speed varies more between starts than repeats."""
    first, second = measure(BASELINE, plan), measure(f"{BASELINE}, again", plan)
    if (apart := difference(first, second)) > tolerance:
        raise CheckError(
            f"Two starts with the same settings give answers that differ by {apart:.2f}, so no"
            f" candidate can be held to {tolerance:g}.",
            "Run rocmbuild verify, or raise --tolerance.",
        )
    return first, Row(BASELINE, first.speeds + second.speeds, "what serve uses without tuning")


def _changing(
    setup: Setup, winners: list[Candidate], before: Plan, group: list[Candidate]
) -> Iterator[tuple[Candidate, Plan]]:
    """Yield each candidate that changes the server's settings, with its plan.

    This skips a candidate that is already the default, or that the user's flags override.
    """
    for one in group:
        if settings_of(plan := setup.plan([*winners, one])) != settings_of(before):
            yield one, plan


def _judged(name: str, got: Measurement, baseline: Measurement, best: Row, tolerance: float) -> Row:
    if got.failure:
        return Row(name, (), f"dropped: {got.failure}")
    if (apart := difference(baseline, got)) > tolerance:
        how = "altogether" if math.isinf(apart) else f"by {apart:.2f}"
        return Row(name, got.speeds, f"dropped: its answers differ {how}")
    lead = Row(name, got.speeds, "").median / best.median - 1
    change = f"{lead:+.0%} on {best.name}"
    if lead >= LEAST_LEAD and min(got.speeds) > max(best.speeds):
        return Row(name, got.speeds, f"chosen: {change}", won=True)
    is_slower = max(got.speeds) < min(best.speeds)
    return Row(name, got.speeds, change if is_slower else f"{change}, within the noise")
