"""Text and JSON output of `car-workbench beliefs`."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from car_core.beliefs import Beliefs, BeliefSummary, ChannelAudit, StepValue, summarise_beliefs
from car_core.beliefs.audit import ChannelGap, compute_channel_gaps
from car_core.beliefs.channels import DEFAULT_CHANNEL
from car_core.cli.common import print_stderr, print_stdout, serialize_rate
from car_core.cli.tables import print_table
from car_core.trace import truncate_text

_MAX_LISTED_RUNS = 20


def serialize_results(results: Sequence[Beliefs]) -> dict[str, Any]:
    """Return the JSON output. `steps`, `runs` and `summary` cover one channel, `audit` all.

    `audit` is present only if a run has several results.
    """
    primary_results = _select_primary_results(results)
    payload = {
        "channel": primary_results[0].channel,
        "evaluator": primary_results[0].evaluator,
        "steps": [
            _serialize_step(result, step) for result in primary_results for step in result.steps
        ],
        "runs": list(map(_serialize_run, primary_results)),
        "summary": _serialize_summary(summarise_beliefs(primary_results)),
        "spend": max((result.spend for result in results), key=lambda spend: spend.calls),
        "partial": any(result.partial for result in results),
    }
    if audits := _build_audits(results):
        gaps = [
            asdict(gap) | {"sign_disagreement": serialize_rate(gap.sign_disagreement)}
            for gap in compute_channel_gaps(audits)
        ]
        payload["audit"] = {"gaps": gaps, "runs": list(map(_serialize_audit, audits))}
    return payload


def print_results(results: Sequence[Beliefs]) -> None:
    primary_results, audits = _select_primary_results(results), _build_audits(results)
    if len(primary_results) == 1:
        _print_run(primary_results[0])
    else:
        _print_runs(primary_results)
    for audit in audits[:_MAX_LISTED_RUNS]:
        _print_audit(audit, with_map=len(audits) == 1)
    if gaps := compute_channel_gaps(audits):
        _print_gaps(gaps)


def _group_results(
    results: Sequence[Beliefs], key: Callable[[Beliefs], str]
) -> list[list[Beliefs]]:
    groups: dict[str, list[Beliefs]] = {}
    for result in results:
        groups.setdefault(key(result), []).append(result)
    return list(groups.values())


def _select_primary_results(results: Sequence[Beliefs]) -> list[Beliefs]:
    groups = _group_results(results, lambda result: result.channel)
    default_groups = (
        g for g in groups if g[0].channel == DEFAULT_CHANNEL and results[0].channel == "direct"
    )
    return [
        group[0]
        for group in _group_results(next(default_groups, groups[0]), lambda result: result.run_id)
    ]


def _build_audits(results: Sequence[Beliefs]) -> list[ChannelAudit]:
    groups = _group_results(results, lambda result: result.run_id)
    return [ChannelAudit.from_results(group) for group in groups if len(group) > 1]


def _format_number(value: float | None, sign: str = "+") -> str:
    return "n/a" if value is None else f"{round(value, 6) + 0.0:{sign}.6f}"


def _build_step_row(step: StepValue) -> list[object]:
    leader = step.after.leader or ("unclear" if step.after.belief else "unscored")
    return [
        step.step,
        truncate_text(step.type, 19),
        _format_number(step.entropy_movement),
        _format_number(step.surprise, ""),
        _format_number(step.gold_margin_gain),
        truncate_text(leader, 30) + (f" ({', '.join(step.marks)})" if step.marks else ""),
    ]


def _print_run(result: Beliefs) -> None:
    print_stdout(result.sentence)
    print_table(
        ["step", "type", "entropy", "surprise", "gold margin", "leader after"],
        map(_build_step_row, result.steps),
        right_aligned={"step", "entropy", "surprise", "gold margin"},
    )
    for remark in result.remarks:
        print_stdout(remark)
    print_stdout(f"{result.source} · {result.spend}")


def _print_runs(results: Sequence[Beliefs]) -> None:
    summary = summarise_beliefs(results)
    print_stdout(summary.sentence)
    print_stdout(summary.mean_sentence)
    if summary.types:
        columns = ["step type", "steps", "mean gain", "median", "damage", "repair"]
        rows = (
            [
                truncate_text(step_type.name, 23),
                f"{step_type.steps:,}",
                f"{step_type.mean:+.3f}",
                f"{step_type.median:+.3f}",
                f"{step_type.damage.hits:,}",
                f"{step_type.repair.hits:,}",
            ]
            for step_type in summary.types
        )
        print_table(columns, rows, right_aligned=columns[1:])
    for result in results[:_MAX_LISTED_RUNS]:
        print_stdout(f"  {truncate_text(result.title, 40)}: {result.sentence}")
    if len(results) > _MAX_LISTED_RUNS:
        print_stderr(f"{len(results) - _MAX_LISTED_RUNS:,} more runs: see --run N or --json.")
    for remark in list(dict.fromkeys(r for result in results for r in result.remarks))[:6]:
        print_stdout(remark)
    print_stdout(
        f"{summary.channel} · {summary.runs:,} runs · {summary.steps:,} steps · {results[-1].spend}"
    )


def _print_audit(audit: ChannelAudit, *, with_map: bool) -> None:
    print_stdout()
    if not with_map:
        print_stdout(truncate_text(audit.results[0].title, 80))
    for sentence in [f"{c.sentence} {c.verdict}" for c in audit.pivots] or [audit.sentence]:
        print_stdout(sentence)
    if with_map and audit.target is not None:
        print_stdout(f"Gain in the log-odds of “{audit.target}”, step by step (* = pivot):")
        step_columns = [str(step.step) for step in audit.results[0].steps]
        rows = (
            [name, *map(_format_gain, audit.get_gains(result), result.steps, strict=True)]
            for name, result in audit.by_channel.items()
        )
        print_table(["channel", *step_columns], rows)
    for remark in audit.remarks:
        print_stdout(remark)


def _format_gain(gain: float | None, step: StepValue) -> str:
    return ("n/a" if gain is None else f"{gain:+.2f}") + ("*" if step.pivot else "")


def _print_gaps(gaps: Sequence[ChannelGap]) -> None:
    rows = (
        [
            gap.channel,
            f"{gap.mean:+.2f}",
            f"{gap.mean_absolute:.2f}",
            f"{gap.sign_disagreement.hits} of {gap.sign_disagreement.trials}",
        ]
        for gap in gaps
        if gap.mean is not None
    )
    print_stdout()
    columns = ["against direct", "mean gap", "absolute", "opposite signs"]
    print_table(columns, rows, right_aligned=columns[1:3])


def _serialize_step(result: Beliefs, step: StepValue) -> dict[str, Any]:
    return {
        "run": result.title,
        "step": step.step,
        "type": step.type,
        "channel": result.channel,
        "entropy_movement": step.entropy_movement,
        "surprise": step.surprise,
        "gold_margin_gain": step.gold_margin_gain,
        "belief_before": step.before.belief,
        "belief_after": step.after.belief,
        "pivot": step.pivot,
        "damage": step.damage,
        "repair": step.repair,
        "flags": step.flags,
        "unscored": step.before.problem or step.after.problem or None,
    }


def _serialize_run(result: Beliefs) -> dict[str, Any]:
    return {
        "id": result.run_id,
        "run": result.title,
        "sentence": result.sentence,
        "candidates": result.question.ids,
        "gold": result.question.gold,
        "pivots": result.pivots,
        "notes": result.remarks,
    }


def _serialize_summary(summary: BeliefSummary) -> dict[str, Any]:
    types = [
        asdict(step_type)
        | {"damage": serialize_rate(step_type.damage), "repair": serialize_rate(step_type.repair)}
        for step_type in summary.types
    ]
    return asdict(summary) | {"types": types, "sign_is_stable": summary.sign_is_stable}


def _serialize_audit(audit: ChannelAudit) -> dict[str, Any]:
    return {
        "run": audit.results[0].title,
        "sentence": audit.sentence,
        "target": audit.target,
        "gains": {name: audit.get_gains(result) for name, result in audit.by_channel.items()},
        "pivots": [asdict(check) | {"holds": check.holds} for check in audit.pivots],
        "layouts": audit.layouts,
        "notes": audit.remarks,
    }
