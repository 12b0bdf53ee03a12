"""Evaluate outcome rules on recorded runs, and compare with the recorded outcomes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from car_core.errors import InputError
from car_core.harness import Outcome, Rules
from car_core.harness.writes import list_task_trials
from car_core.harness_file.schema import HarnessFile
from car_core.stats.proportions import Rate
from car_core.text import format_count
from car_core.trace import Trace


@dataclass(frozen=True)
class Agreement:
    scored_runs: list[tuple[Trace, Outcome]]
    unscored_count: int
    """The number of runs that lack data the rules need, such as reference actions."""
    withheld_runs: list[tuple[Trace, str]]
    """The runs of tasks on which the rules contradict a recorded outcome, with the reason."""
    held_out: Agreement | None = None
    """For the reference rule, which learns from the file: each run scored as if it were absent."""

    @property
    def pass_count(self) -> int:
        return sum(outcome.passed for _, outcome in self.scored_runs)

    @property
    def disagreements(self) -> list[tuple[Trace, Outcome]]:
        return [(run, o) for run, o in self.scored_runs if run.passed not in (None, o.passed)]

    @property
    def rate(self) -> Rate:
        """The agreement rate among the runs that have a recorded outcome."""
        labelled_count = sum(run.passed is not None for run, _ in self.scored_runs)
        return Rate(labelled_count - len(self.disagreements), labelled_count)

    @property
    def sentence(self) -> str:
        rate = self.rate
        if self.held_out and self.held_out.rate.trials:
            return f"{self.held_out.sentence[:-1]}, each left out in turn."
        if self.withheld_runs and not self.scored_runs:
            return "The rule contradicts the recorded outcomes of every task."
        if not self.scored_runs:
            return "The rule needs reference actions, which these runs lack."
        if not rate.trials:
            return (
                f"The rule passes {self.pass_count} of "
                f"{format_count(len(self.scored_runs), 'run')}."
            )
        return (
            f"The rule agrees with the recorded outcome on {rate.hits} "
            f"of {format_count(rate.trials, 'run')}."
        )

    def get_outcome(self, trace: Trace) -> Outcome | None:
        return next((outcome for run, outcome in self.scored_runs if run.id == trace.id), None)


def measure_agreement(file: HarnessFile, runs: Sequence[Trace]) -> Agreement | None:
    """Score `runs` with the rules in `file`.

    Returns None for other kinds of outcome, because a preview must not call a model or run code.
    """
    if file.outcome is None or not file.outcome.rules:
        return None
    kinds = {name: tool.kind for name, tool in file.tools.items() if tool.kind}
    rules = Rules(file.outcome.rules, file.outcome.passed_label, kinds)
    agreement = _score_runs(rules, runs)
    if not (rules.uses_reference and any(map(list_task_trials, runs))):
        return agreement
    return replace(agreement, held_out=_score_runs(rules, list(map(_hold_out, runs))))


def _score_runs(rules: Rules, runs: Sequence[Trace]) -> Agreement:
    scored_runs, withheld_runs = [], []
    for run in runs:
        if reason := rules.get_withheld_reason(run):
            withheld_runs.append((run, reason))
            continue
        with suppress(InputError):
            scored_runs.append((run, rules(run)))
    return Agreement(scored_runs, len(runs) - len(scored_runs) - len(withheld_runs), withheld_runs)


def _hold_out(run: Trace) -> Trace:
    """Return `run` with only the other trials of its task as siblings, and not as theirs."""
    others: list[Trace] = []
    others += [
        replace(trial, siblings=lambda: others)
        for trial in list_task_trials(run)
        if trial.id != run.id
    ]
    return replace(run, siblings=lambda: others)
