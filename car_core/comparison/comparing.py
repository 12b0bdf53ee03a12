"""Compare each side with the baseline, with the task as the unit of analysis."""

from collections import Counter
from collections.abc import Callable, Sequence
from statistics import fmean, median_high

from car_core.comparison.pairing import PAIR_AUTO, UNPAIRED, Pairing, Task, pair_runs
from car_core.comparison.regression import (
    RegressionTest,
    run_paired_regression_test,
    run_unpaired_regression_test,
)
from car_core.comparison.results import (
    Comparison,
    ConfigurationSummary,
    Contrast,
    Label,
    LabelShift,
)
from car_core.comparison.scoring import Scorer, check_outcomes, score_sides
from car_core.comparison.sides import MAX_SIDES, Side, deduplicate_side_names
from car_core.errors import InputError
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.stats import clustered
from car_core.stats.clustered import (
    Difference,
    Repeats,
    compute_known_mean,
    compute_known_means,
)
from car_core.stats.paired import compare_differences
from car_core.trace import Trace

MAX_K = 8
MAX_LABELS = 10
OTHER_LABEL = "other"

_USAGE_GETTERS: dict[str, Callable[[Trace], float | None]] = {
    "steps": lambda run: len(run.steps),
    "tokens": lambda run: (run.usage and run.usage.input_tokens + run.usage.output_tokens) or None,
    "cost": lambda run: run.usage.cost if run.usage else None,
}

Runs = Sequence[Trace]


def compare_sides(
    sides: Sequence[Side], pair_by: str = PAIR_AUTO, spend: UsageTotals | None = None
) -> Comparison:
    """Compare `sides` with the first, at a family-wise false positive rate of at most 5%."""
    if not 1 <= len(sides) <= MAX_SIDES:
        raise InputError(f"There are {len(sides)} sides to compare. Give 1 to {MAX_SIDES}.")
    for side in sides:
        if not (side.runs or side.pending):
            raise InputError(f"{side.name} has no runs. Leave it out, or load its runs.")
    sides = deduplicate_side_names(sides)
    pairing = pair_runs(sides, pair_by)
    warnings = check_outcomes(sides, pairing.tasks)
    labels = _LabelIndex(sides)
    level = clustered.compute_bonferroni_level(len(sides) - 1)
    return Comparison(
        sides,
        pairing,
        [
            _summarize_side(side, _get_side_runs(pairing.tasks, n), labels)
            for n, side in enumerate(sides)
        ],
        [_build_contrast(sides, n, pairing, labels, level) for n in range(1, len(sides))],
        [*pairing.notes, *warnings, *_build_notes(sides, pairing, level)],
        spend or UsageTotals(),
    )


async def compare_rescored(
    session: Session, sides: Sequence[Side], outcome: Scorer, pair_by: str = PAIR_AUTO
) -> Comparison:
    return compare_sides(await score_sides(session, sides, outcome), pair_by, session.spend)


class _LabelIndex:
    """The most common outcome labels over all sides, passing first. The rest become "other"."""

    def __init__(self, sides: Sequence[Side]) -> None:
        runs = [run for side in sides for run in side.runs if run.passed is not None]
        self._common_labels = dict(Counter(map(self._get_raw_label, runs)).most_common(MAX_LABELS))
        distinct_labels = dict.fromkeys([*self._common_labels, *map(self._get_grouped_label, runs)])
        self.labels = sorted(distinct_labels, key=lambda label: not label[1])

    def match_label(self, runs: Runs, label: Label) -> Repeats:
        return [
            None if run.passed is None else self._get_grouped_label(run) == label for run in runs
        ]

    def _get_grouped_label(self, run: Trace) -> Label:
        return (
            label
            if (label := self._get_raw_label(run)) in self._common_labels
            else (OTHER_LABEL, label[1])
        )

    @staticmethod
    def _get_raw_label(run: Trace) -> Label:
        return run.label or ("passed" if run.passed else "failed"), bool(run.passed)


def _get_side_runs(tasks: Sequence[Task], side: int) -> list[Runs]:
    return [task.runs[side] for task in tasks if task.runs[side]]


def _get_pass_flags(runs: Runs) -> Repeats:
    return [run.passed for run in runs]


def _summarize_side(side: Side, tasks: Sequence[Runs], labels: _LabelIndex) -> ConfigurationSummary:
    results = list(map(_get_pass_flags, tasks))
    median_repeats = median_high(len(task) - task.count(None) for task in results)
    usage = {}
    for name in _USAGE_GETTERS:
        means = [mean for runs in tasks if (mean := _compute_mean_usage(runs, name)) is not None]
        usage[name] = fmean(means) if means else None
    return ConfigurationSummary(
        side.name,
        len(side.runs),
        sum(run.passed is None for run in side.runs),
        clustered.estimate_proportion(results),
        {
            k: clustered.estimate_pass_k(results, k)
            for k in range(1, min(median_repeats, MAX_K) + 1)
        },
        {
            kind: clustered.estimate_proportion([labels.match_label(runs, kind) for runs in tasks])
            for kind in labels.labels
        },
        usage,
    )


def _compute_mean_usage(runs: Runs, name: str) -> float | None:
    values = [_USAGE_GETTERS[name](run) for run in runs if run.passed is not None]
    known_values = [value for value in values if value is not None]
    return fmean(known_values) if known_values else None


class _SidePair:
    """The runs that two sides are compared on."""

    def __init__(self, pairing: Pairing, side: int) -> None:
        self.is_paired = pairing.by != UNPAIRED
        self.paired_runs = [
            (t.runs[0], t.runs[side]) for t in pairing.tasks if t.runs[0] and t.runs[side]
        ]
        self.missing_runs = [
            t.runs[0] for t in pairing.tasks if self.is_paired and t.runs[0] and not t.runs[side]
        ]
        """The baseline's runs of each task that `side` has no run of."""
        self._unpaired_runs = _get_side_runs(pairing.tasks, 0), _get_side_runs(pairing.tasks, side)

    def measure_difference(
        self, get_flags: Callable[[Runs], Repeats], level: float
    ) -> tuple[Difference, list[float], list[float]]:
        """Return the difference and each side's per-task means."""
        if not self.is_paired:
            a, b = (list(map(get_flags, tasks)) for tasks in self._unpaired_runs)
            return (
                clustered.estimate_unpaired_difference(a, b, level),
                compute_known_means(a),
                compute_known_means(b),
            )
        flag_pairs = [(get_flags(a), get_flags(b)) for a, b in self.paired_runs]
        scored_pairs = [
            flag_pair for flag_pair in flag_pairs if None not in map(compute_known_mean, flag_pair)
        ]
        means_a, means_b = (
            compute_known_means(flag_pair[side] for flag_pair in scored_pairs) for side in (0, 1)
        )
        return clustered.estimate_paired_difference(flag_pairs, level), means_a, means_b

    def could_missing_tasks_hide_drop(self, level: float) -> bool:
        """Repeat the regression test with a failure in B for each of `missing_runs`."""
        if not self.missing_runs:
            return False
        tasks = [(_get_pass_flags(a), _get_pass_flags(b)) for a, b in self.paired_runs]
        tasks += [(_get_pass_flags(a), [False] * len(a)) for a in self.missing_runs]
        return run_paired_regression_test(tasks, level).status != "no drop shown"

    def run_regression_test(self, level: float) -> RegressionTest:
        if self.is_paired:
            tasks = [(_get_pass_flags(a), _get_pass_flags(b)) for a, b in self.paired_runs]
            return run_paired_regression_test(tasks, level)
        a, b = (list(map(_get_pass_flags, runs)) for runs in self._unpaired_runs)
        return run_unpaired_regression_test(a, b, level)


def _build_contrast(
    sides: Sequence[Side], side: int, pairing: Pairing, labels: _LabelIndex, level: float
) -> Contrast:
    side_pair, names = _SidePair(pairing, side), (sides[0].name, sides[side].name)
    change, a, b = side_pair.measure_difference(_get_pass_flags, level)
    means = list(zip(a, b, strict=True)) if side_pair.is_paired else []
    more_tasks = 0
    # With pending or decisive inconclusive runs, outcomes are needed rather than more tasks.
    has_missing_outcomes = any(run.passed is None for n in (0, side) for run in sides[n].runs)
    is_withheld = (
        sides[0].pending
        or sides[side].pending
        or (has_missing_outcomes and change.p_value < 1 - level)
    )
    if change.value is not None and not change.sign and not is_withheld:
        samples = [[y - x for x, y in means]] if means else [a, b]
        more_tasks = max(
            1, clustered.estimate_required_tasks(change.value, samples, level) - min(len(a), len(b))
        )
    regression_test = side_pair.run_regression_test(level)
    return Contrast(
        *names,
        level,
        change,
        fmean(a) if a else None,
        fmean(b) if b else None,
        regression_test,
        paired=len(means),
        only_a=sum(x > 0 == y for x, y in means),
        only_b=sum(y > 0 == x for x, y in means),
        favour_a=sum(x > y for x, y in means),
        favour_b=sum(y > x for x, y in means),
        unpaired={
            names[0]: _list_unpaired_tasks(pairing.tasks, 0, side),
            names[1]: _list_unpaired_tasks(pairing.tasks, side, 0),
        },
        missing_tasks=len(side_pair.missing_runs),
        missing_tasks_hide_drop=regression_test.status == "no drop shown"
        and not sides[side].pending
        and side_pair.could_missing_tasks_hide_drop(level),
        more_tasks=more_tasks,
        shifts=_find_label_shifts(side_pair, labels, level),
        usage={
            name: usage_difference
            for name in _USAGE_GETTERS
            if (usage_difference := _compute_usage_difference(side_pair, name))
        },
    )


def _list_unpaired_tasks(tasks: Sequence[Task], side: int, other: int) -> list[str]:
    """Return the names of tasks that `side` ran and that have no outcome on `other`.

    A task with no outcome on either side is listed once, under the first side that ran it.
    """

    def is_scored(task: Task, n: int) -> bool:
        return any(run.passed is not None for run in task.runs[n])

    return [
        task.name
        for task in tasks
        if task.runs[side]
        and not is_scored(task, other)
        and (is_scored(task, side) or side < other or not task.runs[other])
    ]


def _find_label_shifts(side_pair: _SidePair, labels: _LabelIndex, level: float) -> list[LabelShift]:
    failures = [label for label in labels.labels if not label[1]]
    if len(failures) < 2:
        return []
    shifts = []
    for label in failures:
        change, a, b = side_pair.measure_difference(
            lambda runs: labels.match_label(runs, label),  # noqa: B023
            1 - (1 - level) / len(failures),
        )
        if change.sign:
            shifts.append(LabelShift(label[0], fmean(a), fmean(b)))
    return sorted(shifts, key=lambda shift: -abs(shift.b - shift.a))


def _compute_usage_difference(side_pair: _SidePair, name: str) -> Difference | None:
    means = (
        (_compute_mean_usage(a, name), _compute_mean_usage(b, name))
        for a, b in side_pair.paired_runs
    )
    changes = [b - a for a, b in means if a is not None and b is not None]
    if not changes:
        return None
    usage_difference = compare_differences(changes, bound=max(map(abs, changes)))
    return Difference(
        usage_difference.difference, usage_difference.interval, usage_difference.p_value
    )


def _build_notes(sides: Sequence[Side], pairing: Pairing, level: float) -> list[str]:
    notes = []
    if len(sides) > 1 and pairing.by == UNPAIRED:
        notes.append(
            "The runs are compared unpaired, so easier tasks on one side can pass for a better "
            "configuration. Run both on the same tasks, or pair them by a field that they share."
        )
    if len(sides) > 2:
        notes.append(
            f"To allow for {len(sides) - 1} comparisons, each difference has a "
            f"{level * 100:.3g}% interval and a test to match."
        )
    for side in sides:
        if inconclusive_count := sum(run.passed is None for run in side.runs):
            reason = next(iter(side.provenance.problems), "") if side.provenance else ""
            notes.append(
                f"{side.name}: {inconclusive_count:,} of {len(side.runs):,} "
                "runs are inconclusive. They widen "
                f"the intervals, and are not counted as failures. {reason}".strip()
            )
    if pending := sum(len(side.pending) for side in sides):
        notes.append(f"Partial result: the intervals allow for {pending:,} unfinished runs.")
    return notes
