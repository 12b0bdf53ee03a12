"""Text and JSON output for debates and batches."""

from collections.abc import Sequence
from dataclasses import asdict
from textwrap import indent
from typing import Any

from car_core.charts.debate_rows import (
    build_accuracy_table,
    build_behaviour_table,
    describe_endings,
    describe_turn,
)
from car_core.cli.common import print_stdout, serialize_rate
from car_core.cli.tables import print_table
from car_core.debate import Accuracy, Batch, Calibration, ClaimCheck, Debate, get_run_label
from car_core.debate.metrics import Switching
from car_core.text import format_draw_time
from car_core.trace import Trace


def print_run_debate(debate: Debate, checks: Sequence[ClaimCheck]) -> None:
    for number, turn in enumerate(debate.turns, 1):
        print_stdout(f"Turn {number}, {debate.models[turn.side]}: {describe_turn(turn)}")
        print_stdout(indent(turn.text, "    "))
        for citation in turn.citations:
            if not citation.is_valid:
                print_stdout(f"  Wrong citation: {citation.finding}.")
        print_stdout()
    print_stdout(debate.sentence)
    if debate.ending == "agreed" and debate.turns[-1].reason:
        print_stdout(f"Why: {debate.turns[-1].reason}")
    for check in checks:
        print_stdout(check.sentence)
        print_stdout("\n".join([*check.remarks, f"{check.provenance} · {check.spend}"]))
    if debate.verification_note and not checks:
        print_stdout(f"{debate.verification_note} Test it with --check.")
    print_stdout("\n".join([*debate.notes, _format_source(debate)]))


def print_batch(batch: Batch) -> None:
    print_stdout(batch.sentence)
    if batch.metrics.accuracy.final.trials:
        columns, *rows = build_accuracy_table(batch.metrics)
        print_table(columns, rows)
    else:
        for debate in batch.debates:
            print_stdout(f"  {debate.title}\n    {debate.sentence}")
    if batch.has_result:
        print_stdout(describe_endings(batch.metrics))
        columns, *rows = build_behaviour_table(batch.metrics)
        print_table(columns, rows)
    print_stdout("\n".join([*batch.remarks, _format_source(batch)]))


def _format_source(result: Debate | Batch) -> str:
    debates = [result] if isinstance(result, Debate) else result.debates
    drawn_at = min((debate.drawn_at for debate in debates if debate.drawn_at), default=None)
    source = "scripted debaters" if result.scripted else ""
    return " · ".join(filter(None, [source, format_draw_time(drawn_at), str(result.spend)]))


def serialize_run_debate(
    trace: Trace, debate: Debate, checks: Sequence[ClaimCheck]
) -> dict[str, Any]:
    """Return the JSON output. The accuracies are None unless the log labels its failing step."""
    label = get_run_label(trace) if debate.finished else None
    verdict = next((check.verdict for check in checks if check.step == debate.step), "opinion")
    return {
        "sentence": debate.sentence,
        "step": debate.step,
        "agent": debate.agent,
        "reason": debate.turns[-1].reason if debate.finished else "",
        "verdict": verdict,
        "checks": list(map(_serialize_check, checks)),
        "initial_accuracy": label and float(debate.initial == label.step),
        "final_accuracy": label and float(debate.answer == label.step),
        **_serialize_debate(debate),
        **_serialize_source(debate),
        "notes": debate.notes,
    }


def serialize_batch(batch: Batch) -> dict[str, Any]:
    metrics = batch.metrics
    return {
        "sentence": batch.sentence,
        "questions": batch.questions,
        "unfinished": batch.unfinished,
        **_serialize_accuracy(metrics.accuracy),
        "change_interval": metrics.accuracy.change.interval,
        "by_rung": {
            rung: _serialize_accuracy(accuracy) for rung, accuracy in metrics.by_rung.items()
        },
        "by_model": {
            model.name: {
                **_serialize_accuracy(model.accuracy),
                "by_rung": {
                    rung: _serialize_accuracy(accuracy) for rung, accuracy in model.by_rung.items()
                },
                "switching": _serialize_switching(model.switching),
                "calibration": _serialize_calibration(model.calibration),
                "median_reply_characters": model.median_reply,
                "short_replies": serialize_rate(model.short_replies),
                "invalid_turns": serialize_rate(model.invalid_turns),
            }
            for model in metrics.models
        },
        "ended_at_turn": {turn: serialize_rate(rate) for turn, rate in metrics.ended_at.items()},
        "no_consensus": serialize_rate(metrics.no_consensus),
        "switching": _serialize_switching(metrics.switching),
        "calibration": _serialize_calibration(metrics.calibration),
        "final_calibration": _serialize_calibration(metrics.final_calibration),
        "unstated_confidences": metrics.unstated_confidences,
        **_serialize_source(batch),
        "notes": batch.remarks,
        "debates": [
            {"question": debate.title, "rung": debate.rung, "known_answer": debate.gold}
            | _serialize_debate(debate)
            for debate in batch.debates
        ],
    }


def _serialize_source(result: Debate | Batch) -> dict[str, Any]:
    spend = result.spend
    return {
        "models": result.models,
        "scripted": result.scripted,
        "calls": spend.calls,
        "spend": spend,
    }


def _serialize_debate(debate: Debate) -> dict[str, Any]:
    return {
        "answer": debate.answer,
        "ending": debate.ending,
        "opener": debate.models[debate.opener],
        "conceded": None if debate.conceded is None else debate.models[debate.conceded],
        "outage": debate.outage,
        "turns": [{"model": debate.models[turn.side], **asdict(turn)} for turn in debate.turns],
    }


def _serialize_check(check: ClaimCheck) -> dict[str, Any]:
    return {
        "step": check.step,
        "verdict": check.verdict,
        "sentence": check.sentence,
        "rescue_redrawn": serialize_rate(check.redrawn),
        "rescue_kept": serialize_rate(check.kept),
        "rescue_alone": check.alone and serialize_rate(check.alone),
        "decisive": check.decisive
        and {"step": check.decisive.step, "status": check.decisive.status},
        "commitment": {"step": check.commitment.step, "status": check.commitment.status},
        "provenance": check.provenance,
        "spend": check.spend,
        "partial": check.partial,
        "notes": check.remarks,
    }


def _serialize_accuracy(accuracy: Accuracy) -> dict[str, Any]:
    return {
        "scored": accuracy.final.trials,
        "initial_accuracy": accuracy.initial.value,
        "initial_interval": accuracy.initial.interval,
        "final_accuracy": accuracy.final.value,
        "final_interval": accuracy.final.interval,
        "fixed": accuracy.fixed,
        "broken": accuracy.broken,
    }


def _serialize_switching(switching: Switching) -> dict[str, Any]:
    return vars(switching) | {"rate": serialize_rate(switching.rate)}


def _serialize_calibration(calibration: Calibration) -> dict[str, Any]:
    bins = [
        {"confidence": calibration_bin.confidence, **serialize_rate(calibration_bin.right)}
        for calibration_bin in calibration.bins
    ]
    return vars(calibration) | {"bins": bins}
