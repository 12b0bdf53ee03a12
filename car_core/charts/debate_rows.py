"""Rows and text for debate charts and tables. This module does not import Plotly."""

from collections.abc import Callable
from dataclasses import dataclass

from car_core.debate import RUNGS, Accuracy, Debate, Metrics, Turn
from car_core.debate.metrics import SHORT_REPLY_CHARACTERS, ModelMetrics
from car_core.stats.proportions import Rate


@dataclass(frozen=True)
class Stance:
    turn: int
    """The turn number, starting at 1."""
    side: int
    position: str
    confidence: float | None
    conceded: bool


def get_stances(debate: Debate) -> list[Stance]:
    concession_turn = len(debate.turns) if debate.conceded is not None else None
    return [
        Stance(number, turn.side, turn.position, turn.confidence, number == concession_turn)
        for number, turn in enumerate(debate.turns, 1)
    ]


def describe_turn(turn: Turn) -> str:
    if turn.answer is None:
        return f"invalid, since {turn.fault}"
    confidence_text = (
        "no confidence stated" if turn.confidence is None else f"{turn.confidence:.0%} confident"
    )
    return f"{turn.position}, {confidence_text}"


def build_rung_rows(overall: Accuracy, by_rung: dict[int, Accuracy]) -> dict[str, Accuracy]:
    rungs = {f"Rung {rung}: {RUNGS[rung]}": accuracy for rung, accuracy in by_rung.items()}
    return {name: row for name, row in {"All": overall, **rungs}.items() if row.final.trials}


def build_persuasion_rows(metrics: Metrics) -> dict[str, dict[str, int]]:
    """Count each model's answer changes by result: "right", "wrong" or "unknown"."""
    rows = {}
    for model in metrics.models:
        switching = model.switching
        unknown_count = switching.rate.hits - switching.to_right - switching.to_wrong
        rows[model.name] = {
            "right": switching.to_right,
            "wrong": switching.to_wrong,
            "unknown": unknown_count,
        }
    return rows


def build_accuracy_table(metrics: Metrics) -> list[list[str]]:
    """Return a header row, then accuracy by rung for the whole batch and for each opener."""
    groups = [("Either", metrics.accuracy, metrics.by_rung)]
    groups += [(model.name, model.accuracy, model.by_rung) for model in metrics.models]
    rows = [["Opener", "Questions", "n", "Right at first", "Right in the end", "Fixed", "Broken"]]
    for opener, overall, by_rung in groups:
        for index, (name, row) in enumerate(build_rung_rows(overall, by_rung).items()):
            values = row.final.trials, row.initial, row.final, row.fixed, row.broken
            rows.append(["" if index else opener, name, *map(str, values)])
    return rows


def build_behaviour_table(metrics: Metrics) -> list[list[str]]:
    """Return a header row, then one row per measure with one column per model."""
    measures: dict[str, Callable[[ModelMetrics], str]] = {
        "Changed its answer": lambda m: _format_rate_with_counts(m.switching.rate),
        "Changes to right / wrong": lambda m: f"{m.switching.to_right} / {m.switching.to_wrong}",
        "Opponent's confidence before a change / a hold": lambda m: _format_pair(
            m.switching.opponent_before_switch, m.switching.opponent_before_hold
        ),
        "Opening confidence when right / wrong": lambda m: _format_pair(
            m.calibration.when_right, m.calibration.when_wrong
        ),
        "Brier score / calibration error": lambda m: _format_pair(
            m.calibration.brier, m.calibration.ece
        ),
        "Median reply, in characters": lambda m: _format_number(m.median_reply, ",.0f"),
        f"Replies under {SHORT_REPLY_CHARACTERS} characters": lambda m: _format_rate_with_counts(
            m.short_replies
        ),
        "Invalid turns": lambda m: _format_rate_with_counts(m.invalid_turns),
    }
    rows = [
        [name, *map(format_measure, metrics.models)] for name, format_measure in measures.items()
    ]
    return [["", *(model.name for model in metrics.models)], *rows]


def describe_endings(metrics: Metrics) -> str:
    turn_counts = ", ".join(
        f"{rate.hits:,} at turn {turn}" for turn, rate in metrics.ended_at.items()
    )
    sentence = f"Debates ended: {turn_counts}; {metrics.no_consensus.hits:,} with no consensus."
    if metrics.accuracy.final.trials:
        accuracy = metrics.accuracy
        sentence += f" {accuracy.fixed:,} fixed and {accuracy.broken:,} broken: {accuracy.change}."
    if unstated_count := metrics.unstated_confidences:
        sentence += f" Calibration leaves out turns with no stated confidence: {unstated_count:,}."
    return sentence


def _format_rate_with_counts(rate: Rate) -> str:
    return f"{rate.hits:,} of {rate.trials:,}, {rate}" if rate.trials else "n/a"


def _format_pair(first: float | None, second: float | None) -> str:
    return f"{_format_number(first, '.2f')} / {_format_number(second, '.2f')}"


def _format_number(value: float | None, format_spec: str) -> str:
    return "n/a" if value is None else format(value, format_spec)
