"""Score one model alone, the debate and trivial baselines on logs whose failing step is known."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

from car_core.debate.batch import check_limit, describe_unfinished, run_concurrently
from car_core.debate.engine import DebateRunner
from car_core.debate.panel import Panel
from car_core.debate.parsing import normalize_name
from car_core.debate.questions import read_entries
from car_core.debate.records import Debate, Turn
from car_core.debate.topics import RunTopic, list_agents
from car_core.errors import InputError
from car_core.importers.values import as_dict, filter_dicts, get_by_path, parse_int
from car_core.models import InfrastructureError, JobCancelledError
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.stats.paired import PairedComparison, compare_differences
from car_core.stats.proportions import Interval, compute_wilson_interval, format_proportion
from car_core.text import format_count
from car_core.trace import Trace, compute_hash


@dataclass(frozen=True)
class LabelledRun:
    trace: Trace
    step: int
    agent: str | None = None
    """The labelled agent. Set only for a multi-agent log."""


@dataclass(frozen=True)
class HitRate:
    """A proportion. `hits` can be fractional, because the random baseline is an expected value."""

    hits: float
    runs: int

    @property
    def value(self) -> float | None:
        return self.hits / self.runs if self.runs else None

    @property
    def interval(self) -> Interval:
        return compute_wilson_interval(self.hits, self.runs)

    def __str__(self) -> str:
        return format_proportion(self.value, self.interval)


@dataclass(frozen=True)
class MethodScore:
    method: str
    step: HitRate
    agent: HitRate
    invalid: int = 0
    debate_gain: PairedComparison | None = None
    """The debate's exact-step accuracy minus this method's, on the same runs."""


@dataclass(frozen=True)
class DebatedRun:
    label: LabelledRun
    debate: Debate
    alone: tuple[Turn, ...]
    """Each model's answer with no debate, in the order of the models."""


@dataclass(frozen=True, repr=False)
class Scoreboard:
    alone: tuple[MethodScore, ...]
    debate: MethodScore
    baselines: tuple[MethodScore, ...]
    runs: tuple[DebatedRun, ...]
    """The runs that every method finished. Only these are scored."""
    unfinished: int = 0
    remarks: tuple[str, ...] = ()
    spend: UsageTotals = field(default_factory=UsageTotals)

    @property
    def has_result(self) -> bool:
        return bool(self.runs)

    @property
    def scores(self) -> tuple[MethodScore, ...]:
        return (*self.alone, self.debate, *self.baselines)

    @property
    def opening(self) -> HitRate:
        """The exact-step accuracy of the debates' first turns."""
        return HitRate(
            sum(run.debate.initial == run.label.step for run in self.runs), len(self.runs)
        )

    @property
    def sentence(self) -> str:
        if not self.runs:
            return "No debate has finished yet."
        best = max(self.baselines, key=lambda score: score.step.hits)
        return (
            f"The debate names the labelled step in {self.debate.step} "
            f"of {format_count(len(self.runs), 'run')}. "
            f"The best trivial baseline, {best.method}, gets {best.step}."
        )

    def __repr__(self) -> str:
        return f"<Scoreboard: {self.sentence}>"


def label_runs(
    traces: Sequence[Trace], labels: str | os.PathLike[str] | None = None
) -> tuple[list[LabelledRun], list[str]]:
    """Return the labelled runs among `traces`, and a remark if any were excluded.

    Who&When logs contain their labels. `labels` is the path of a file in AgentRx format.
    """
    entries = {} if labels is None else _load_agentrx_entries(Path(labels))
    labelled_runs = [label for trace in traces if (label := get_run_label(trace, entries))]
    if not labelled_runs:
        raise InputError(
            "None of these runs has a labelled step. Give Who&When logs, or tau-bench runs "
            "with their AgentRx labels (--labels)."
        )
    unlabelled_count = len(traces) - len(labelled_runs)
    remark = (
        f"{unlabelled_count} of {len(traces)} runs are left out: "
        "no label points at a step of theirs."
    )
    return labelled_runs, [remark] if unlabelled_count else []


def get_run_label(trace: Trace, entries: dict[str, int] | None = None) -> LabelledRun | None:
    """Return `trace` with its labelled step, or None.

    Labels index the log's entries. A user or tool entry maps to the step that it responds to.
    """
    metadata = trace.metadata
    entry = entries.get(trace.task_id or "") if entries else parse_int(metadata.get("mistake_step"))
    steps = metadata.get("step_of_entry")
    if entry is None or not isinstance(steps, list) or not 0 <= entry < len(steps):
        return None
    if (step := parse_int(steps[entry])) is None or step >= len(trace.steps):
        return None
    agent = metadata.get("mistake_agent") if list_agents(trace) else None
    return LabelledRun(trace, step, agent if isinstance(agent, str) else None)


def _load_agentrx_entries(file: Path) -> dict[str, int]:
    entries = {}
    for record in map(as_dict, read_entries(file)):
        root = get_by_path(record, "root_cause.failure_id")
        for failure in filter_dicts(record.get("failures")):
            number = parse_int(failure.get("step_number"))
            if number and str(failure.get("failure_id")) == str(root):
                entries[str(record.get("trajectory_id"))] = number - 1
    if not entries:
        raise InputError(
            f"{file.name} holds no labels. Give AgentRx's file: a list of objects with "
            "`trajectory_id`, `failures` and `root_cause`."
        )
    return entries


def select_runs(labelled: Sequence[LabelledRun], limit: int | None, seed: int) -> list[LabelledRun]:
    check_limit(limit)
    return sorted(labelled, key=lambda label: compute_hash(seed, label.trace.id))[:limit]


async def score_runs(
    session: Session,
    panel: Panel,
    labelled: Sequence[LabelledRun],
    *,
    seed: int = 0,
    notes: Sequence[str] = (),
) -> Scoreboard:
    """Score each model alone, the debate and the baselines on `labelled`.

    A model alone gets the opening prompt, so the opener's first turn is reused as its answer.
    """
    debated_runs: dict[int, DebatedRun] = {}
    errors: list[str] = []

    async def run_one_debate(index: int) -> None:
        label = labelled[index]
        runner = DebateRunner(session, panel, RunTopic(label.trace), seed)
        debate = await runner.run()
        errors.append(debate.outage)
        try:
            if debate.finished:
                solo_turns = debate.turns[0], await runner.generate_turn(1 - debate.opener)
                debated_runs[index] = DebatedRun(
                    label, debate, solo_turns[:: -1 if debate.opener else 1]
                )
        except (InfrastructureError, JobCancelledError) as error:
            errors.append(str(error))

    def build_result() -> Scoreboard:
        runs = tuple(debated_runs[index] for index in sorted(debated_runs))
        unfinished = len(labelled) - len(runs)
        truncated_count = sum(any("shortened" in note for note in run.debate.notes) for run in runs)
        remarks = [*panel.notes, *notes, *describe_unfinished(unfinished, len(labelled), errors)]
        remarks += sorted({n for run in runs for n in run.debate.notes if "sent without" in n})
        if truncated_count:
            remarks.append(
                f"{truncated_count} of {len(runs)} runs were shortened to fit the window."
            )
        return Scoreboard(
            *compute_scores(runs, panel.names), runs, unfinished, (*remarks,), session.spend
        )

    await run_concurrently(session, panel, range(len(labelled)), run_one_debate, build_result)
    return build_result()


_Guesses = Sequence[tuple[Any, str | None]]
"""Equally likely (step, agent) predictions."""


def compute_scores(
    runs: Sequence[DebatedRun], names: Sequence[str]
) -> tuple[tuple[MethodScore, ...], MethodScore, tuple[MethodScore, ...]]:
    debate_hits = [run.debate.answer == run.label.step for run in runs]

    def score_method(
        method: str, get_guesses: Callable[[DebatedRun], _Guesses], compare: bool = True
    ) -> MethodScore:
        guesses = [(run.label, get_guesses(run)) for run in runs]
        steps = [
            fmean(step == label.step for step, _ in run_guesses) for label, run_guesses in guesses
        ]
        agents = [
            fmean(
                normalize_name(agent or "") == normalize_name(label.agent)
                for _, agent in run_guesses
            )
            for label, run_guesses in guesses
            if label.agent
        ]
        gains = [hit - other for hit, other in zip(debate_hits, steps, strict=True)]
        return MethodScore(
            method,
            HitRate(sum(steps), len(steps)),
            HitRate(sum(agents), len(agents)),
            sum(run_guesses[0][0] is None for _, run_guesses in guesses),
            compare_differences(gains) if compare and runs else None,
        )

    def score_single_model(side: int) -> MethodScore:
        method = f"{names[side]} alone"
        return score_method(method, lambda run: [(run.alone[side].answer, run.alone[side].agent)])

    def score_baseline(method: str, step_slice: slice) -> MethodScore:
        return score_method(
            method, lambda run: [(s.index, s.speaker) for s in run.label.trace.steps[step_slice]]
        )

    return (
        (score_single_model(0), score_single_model(1)),
        score_method("debate", lambda run: [(run.debate.answer, run.debate.agent)], compare=False),
        (
            score_baseline("a random step", slice(None)),
            score_baseline("the first step", slice(1)),
            score_baseline("the last step", slice(-1, None)),
        ),
    )
