"""Build a report section for each result type, from the rows that the dashboard's charts use."""

import re
from collections.abc import Sequence

from car_core.ablation.results import Drivers
from car_core.attribution.results import Blame, Commitment
from car_core.attribution.verdict import Cause
from car_core.beliefs import Beliefs, ChannelAudit
from car_core.charts.attribution import build_blame_figure, build_blame_rows, build_rescue_figure
from car_core.charts.beliefs import build_belief_figure, format_signed
from car_core.charts.beliefs_audit import build_channel_figure
from car_core.charts.debate_rows import describe_turn
from car_core.charts.outcomes import build_outcome_rows
from car_core.charts.redraws import build_redraw_rows
from car_core.comparison import Comparison
from car_core.debate import ClaimCheck, Debate
from car_core.evidence import Audit
from car_core.fixes.results import FixResult, Trial
from car_core.report import methods
from car_core.report.document import Cell, Estimate, Section, Table, Tone
from car_core.rollout import Experiment, Provenance, get_step_context
from car_core.runtime.budget import UsageTotals
from car_core.stats.clustered import ClusteredProportion, Difference
from car_core.stats.proportions import Interval, format_interval, format_probability
from car_core.text import format_draw_time
from car_core.trace import Message, Trace, describe_action, format_message

_MAX_LISTED_ROWS = 8
_GATE_LABELS = {"ALLOW": "supported", "DEFER": "evidence missing", "BLOCK": "against the evidence"}


def build_cause_section(cause: Cause, trace: Trace) -> Section:
    verdict = cause.verdict
    rows: list[list[Cell]] = [
        [
            step.index,
            describe_action(step.message, 70),
            Estimate.from_rate(rate, "passed"),
            rate.trials,
        ]
        for step, rate in zip(trace.steps, verdict.rescue, strict=False)
        if rate and rate.trials
    ]
    redraw_rows: list[list[Cell]] = [
        [row.label, Estimate.from_rate(row.passes, "passed"), row.passes.trials]
        for row in build_redraw_rows(cause)
    ]
    return Section(
        "commitment",
        "Where the run was lost",
        verdict.sentence,
        [
            Table(["Step", "Action", "Rescued by a redraw", "Rollouts"], rows),
            Table([f"Redraws of step {cause.step}", "Passed", "Rollouts"], redraw_rows),
        ],
        _list_cause_notes(cause, len(verdict.rescue) - len(rows)),
        _format_source(verdict.rollouts, verdict.provenance, verdict.spend, verdict.partial),
        build_rescue_figure(cause),
        methods.COMMITMENT.format(threshold=verdict.threshold)
        if isinstance(verdict, Commitment)
        else methods.DECISIVE,
    )


def _list_cause_notes(cause: Cause, unprobed_count: int) -> list[str]:
    verdict, decisive, notes = cause.verdict, cause.decisive, []
    if cause.step is not None:
        confidence_text = format_probability(verdict.confidence)
        notes.append(f"The posterior probability of this step is {confidence_text}.")
        if decisive and decisive.drop is not None and decisive.interval:
            drop_text = f"{decisive.drop * 100:.0f} points ({format_interval(decisive.interval)})"
            notes.append(f"It lowered the chance of passing by {drop_text}.")
    notes += [*filter(None, [cause.commitment_sentence]), *cause.notes]
    if unprobed_count:
        notes.append(f"{unprobed_count:,} of {len(verdict.rescue):,} steps were not probed.")
    matches = cause.commitment.action_match if cause.commitment else ()
    return notes + [str(match) for match in matches if match.step == verdict.step]


def build_blame_section(blame: Blame, trace: Trace) -> Section:
    rows: list[list[Cell]] = [
        [
            row.step,
            describe_action(step.message, 70),
            row.detail
            if row.value is None
            else _to_points_estimate(row.value, (row.low, row.high)),
        ]
        for step, row in zip(trace.steps, build_blame_rows(blame), strict=False)
    ]
    return Section(
        "blame",
        "Shares of the blame" + (", in time order" if blame.is_time_ordered else ""),
        blame.sentence,
        [Table(["Step", "Action", "Added chance of failure"], rows)],
        [*blame.notes, *blame.provenance.problem_sentences],
        _format_source(blame.rollouts, blame.provenance, blame.spend, blame.partial),
        build_blame_figure(blame),
        methods.DROPS if blame.is_time_ordered else methods.BLAME,
    )


def build_experiment_section(experiment: Experiment, _: Trace) -> Section:
    outcomes: list[list[Cell]] = []
    for row in build_outcome_rows(experiment):
        rates = (
            Estimate.from_rate(r, _get_tone(row.passes)) for r in (row.changed, row.control) if r
        )
        outcomes.append([row.label, *rates])
    alternative_rows: list[list[Cell]] = [
        [group.action, len(group.rollouts), Estimate.from_rate(group.failure, "failed")]
        for group in experiment.arm.alternatives()[:_MAX_LISTED_ROWS]
    ]
    provenance = experiment.provenance
    columns = ["Outcome", "With the change"]
    if experiment.control:
        columns.append("Unchanged")
    return Section(
        "experiment",
        f"What if: {experiment.description}",
        experiment.sentence,
        [
            Table(columns, outcomes),
            Table(["What the agent did next", "Rollouts", "Failed"], alternative_rows),
        ],
        [*experiment.remarks, *map(str, experiment.action_match[:1])],
        _format_source(provenance.rollouts, provenance, experiment.spend, experiment.partial),
    )


def build_drivers_section(drivers: Drivers, _: Trace) -> Section:
    rows: list[list[Cell]] = [
        [driver.part.text, driver.part.source, _to_points_estimate(driver.value, driver.interval)]
        for driver in drivers.ranked[:_MAX_LISTED_ROWS]
    ]
    return Section(
        "drivers",
        f"What drove step {drivers.step}",
        drivers.sentence,
        [Table(["Part of the context", "From", "Adds"], rows)],
        drivers.notes,
        _format_source(drivers.rollouts, drivers.provenance, drivers.spend, drivers.partial),
        method=methods.DRIVERS,
    )


def build_beliefs_section(beliefs: Beliefs, _: Trace) -> Section:
    rows: list[list[Cell]] = [
        [
            step.step,
            step.after.leader or "no clear leader",
            *(
                Estimate(format_signed(value), value)
                for value in (step.entropy_movement, step.surprise, step.gold_margin_gain)
            ),
            ", ".join(step.marks),
        ]
        for step in beliefs.steps
        if step.scored
    ]
    columns = [
        "Step",
        "Leads after it",
        "Entropy movement",
        "Surprise",
        "Gold margin gain",
        "Marks",
    ]
    return Section(
        "beliefs",
        f"Beliefs, {beliefs.channel} channel",
        beliefs.sentence,
        [Table(columns, rows)],
        beliefs.remarks,
        f"{beliefs.source} · {beliefs.spend}",
        build_belief_figure(beliefs),
        methods.BELIEFS,
    )


def build_channels_section(audit: ChannelAudit, _: Trace) -> Section:
    gaps: list[list[Cell]] = [
        [
            gap.channel,
            *(Estimate(format_signed(value), value) for value in (gap.mean, gap.mean_absolute)),
            str(gap.sign_disagreement),
        ]
        for gap in audit.gaps
    ]
    columns = ["Channel", "Mean gap from direct", "Mean absolute gap", "Opposite signs"]
    other_pivot_sentences = [
        check.sentence for check in audit.pivots if check is not audit.main_pivot
    ]
    return Section(
        "channels",
        "Beliefs, across channels",
        audit.sentence,
        [Table(columns, gaps)],
        [*other_pivot_sentences, *audit.remarks],
        f"The {len(audit.results)} channels below",
        build_channel_figure(audit),
        methods.BELIEFS,
    )


def build_evidence_section(audit: Audit, _: Trace) -> Section:
    actions: list[list[Cell]] = [
        [action.call.step, action.call.tool, _GATE_LABELS[action.gate], action.sentence]
        for action in audit.actions
    ]
    action_sentences = {action.sentence for action in audit.actions}
    findings: list[list[Cell]] = [
        [finding.step, finding.kind, finding.sentence]
        for finding in audit.findings
        if finding.sentence not in action_sentences
    ]
    notes = (
        ["The run passed, but on an action that was not supported."]
        if audit.is_unsupported_pass
        else []
    )
    if unjudged_tools := list(dict.fromkeys(call.tool for call in audit.unchecked_calls)):
        notes.append(f"Not judged, as they could be reads or writes: {', '.join(unjudged_tools)}.")
    return Section(
        "evidence",
        "Evidence",
        audit.sentence,
        [
            Table(["Step", "Action", "Standing", "Why"], actions),
            Table(["Step", "Kind", "Finding"], findings),
        ],
        notes,
        "The recording" + (" and its case" if audit.score else "") + " · no model calls",
        method=methods.EVIDENCE,
    )


def build_fix_section(result: FixResult, trace: Trace) -> Section:
    trial = result.final
    groups: list[list[Cell]] = [
        [
            f"{group.runs} that had {recorded_outcome}",
            Estimate.from_rate(group.control, "passed"),
            Estimate.from_rate(group.fixed, "passed"),
            _to_difference_estimate(group.change),
        ]
        for recorded_outcome, group in (("failed", trial.on_failed), ("passed", trial.on_passed))
        if group.runs
    ]
    runs: list[list[Cell]] = [
        [
            run.title,
            *(Estimate.from_rate(rate, "passed") for rate in (run.unchanged_rate, run.fixed_rate)),
        ]
        for run in trial.runs
    ]
    rates = ["Pass without the fix", "Pass with the fix"]
    rollouts = sum(len(run.control + run.again + run.fixed) for run in trial.runs)
    return Section(
        "fix",
        f"Fix tested: {trial.fix}",
        result.sentence,
        [
            Table(["The change", "Text"], _build_edit_rows(trial, trace)),
            Table(["Runs", *rates, "Change"], groups),
            Table(["Run", *rates], runs),
        ],
        result.notes,
        _format_source(rollouts, trial.provenance, result.spend, result.partial),
        method=methods.FIX,
    )


def _build_edit_rows(trial: Trial, trace: Trace) -> list[list[Cell]]:
    """Return table rows with the full text of the fix, so that a reader can apply it."""
    edits: list[list[Cell]] = []
    if variant := trial.variant:
        texts = {"System prompt": variant.system_prompt, "Added to it": variant.add_to_prompt}
        texts |= {f"Description of {tool}": text for tool, text in variant.describe_tools.items()}
        edits += ([name, text] for name, text in texts.items() if text)
    for start in (run.start for run in trial.runs if run.run_id == trace.id):
        if start.action:
            edits.append([f"Forced at step {start.step}", format_message(start.action)])
        if start.observation:
            edits.append([f"The answer to step {start.step}", start.observation[1]])
        if start.context:
            old, new = (
                _split_sentences(get_step_context(trace, start.step)),
                _split_sentences(start.context),
            )
            edits += (["Removed", sentence] for sentence in old if sentence not in new)
            edits += (["Added", sentence] for sentence in new if sentence not in old)
    return edits


def _split_sentences(messages: Sequence[Message]) -> dict[str, None]:
    texts = (message.get("content") or "" for message in messages)
    return dict.fromkeys(s for text in texts for s in re.split(r"(?<=[.!?])\s+|\n+", text) if s)


def build_comparison_section(comparison: Comparison, _: Trace) -> Section:
    changes: list[Cell] = [
        "baseline",
        *(_to_difference_estimate(c.change) for c in comparison.contrasts),
    ]
    sides: list[list[Cell]] = [
        [
            side.name,
            side.pass_rate.tasks,
            side.runs,
            _to_proportion_estimate(side.pass_rate, True),
            change,
        ]
        for side, change in zip(comparison.standings, changes, strict=True)
    ]
    outcomes: list[list[Cell]] = [
        [f"{side.name}: {label}", _to_proportion_estimate(proportion, passes)]
        for side in comparison.standings
        for (label, passes), proportion in side.labels.items()
        if len(side.labels) > 2
    ]
    origins = (
        f"{side.name}: {len(side.runs):,} runs, {side.provenance or 'as recorded'}"
        for side in comparison.sides
    )
    return Section(
        "comparison",
        "Comparison",
        " ".join(contrast.headline for contrast in comparison.contrasts) or comparison.sentence,
        [
            Table(["Side", "Tasks", "Runs", "Passes", "Against the baseline"], sides),
            Table(["Outcome", "Share"], outcomes),
        ],
        [*(f"{c.b}: {c.detail}" for c in comparison.contrasts), *comparison.notes],
        " · ".join([*origins, str(comparison.spend)]),
        method=methods.COMPARISON,
    )


def build_debate_section(debate: Debate, _: Trace) -> Section:
    turns: list[list[Cell]] = [
        [number, debate.models[turn.side], describe_turn(turn), turn.reason or turn.text]
        for number, turn in enumerate(debate.turns, 1)
    ]
    citation_errors = [
        f"Turn {number}: {citation.finding}."
        for number, turn in enumerate(debate.turns, 1)
        for citation in turn.citations
        if not citation.is_valid
    ]
    debaters = "scripted debaters" if debate.scripted else " and ".join(debate.models)
    return Section(
        "debate",
        "Debate",
        debate.sentence,
        [Table(["Turn", "Model", "Position", "Reason"], turns)],
        [*citation_errors, *debate.notes],
        " · ".join(
            filter(
                None,
                [
                    f"The opinion of {debaters}",
                    format_draw_time(debate.drawn_at),
                    str(debate.spend),
                ],
            )
        ),
        method=methods.DEBATE,
    )


def build_claim_check_section(check: ClaimCheck, _: Trace) -> Section:
    rates = {"redrawn": check.redrawn, "kept": check.kept, "redrawn alone": check.alone}
    rows: list[list[Cell]] = [
        [f"Step {check.step} {condition}", Estimate.from_rate(rate, "passed"), rate.trials]
        for condition, rate in rates.items()
        if rate
    ]
    return Section(
        "claim",
        f"The claim that step {check.step} is at fault",
        check.sentence,
        [Table(["Replay", "Goes well", "Rollouts"], rows)],
        check.remarks,
        _format_source(check.provenance.rollouts, check.provenance, check.spend, check.partial),
        method=methods.DEBATE,
    )


def _format_source(rollouts: int, provenance: Provenance, spend: UsageTotals, partial: bool) -> str:
    prefix = ["Partial result"] if partial else []
    parts = [*prefix, f"{rollouts:,} rollouts", *provenance.labels, spend]
    return " · ".join(map(str, parts))


def _get_tone(passes: bool) -> Tone:
    return "passed" if passes else "failed"


def _to_points_estimate(value: float, interval: Interval) -> Estimate:
    points = round(value * 100)
    unit = "point" if abs(points) == 1 else "points"
    return Estimate(f"{points} {unit} ({format_interval(interval)})", value, interval)


def _to_difference_estimate(change: Difference) -> Estimate:
    return Estimate(str(change), change.value, change.interval)


def _to_proportion_estimate(proportion: ClusteredProportion, passes: bool) -> Estimate:
    return Estimate(
        str(proportion), proportion.value, proportion.interval, proportion.tasks, _get_tone(passes)
    )
