"""Build a masked Document from a run's findings, with the verdict first."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from car_core.ablation.results import Drivers
from car_core.attribution.decisive import DecisiveStep
from car_core.attribution.results import Blame, Commitment
from car_core.attribution.verdict import Cause
from car_core.beliefs import Beliefs, ChannelAudit
from car_core.comparison import Comparison
from car_core.debate import ClaimCheck, Debate
from car_core.errors import InputError
from car_core.evidence import Audit
from car_core.fixes.results import FixResult
from car_core.report import methods, sections
from car_core.report.document import Document, Section
from car_core.report.findings import Findings
from car_core.rollout import Experiment
from car_core.runtime.budget import format_cost
from car_core.text import format_count
from car_core.trace import Trace, describe_action
from car_core.trace.redaction import Redactor

_SECTION_BUILDERS: dict[type, Callable[[Any, Trace], Section]] = {
    Cause: sections.build_cause_section,
    Blame: sections.build_blame_section,
    Drivers: sections.build_drivers_section,
    Experiment: sections.build_experiment_section,
    ChannelAudit: sections.build_channels_section,
    Beliefs: sections.build_beliefs_section,
    Audit: sections.build_evidence_section,
    FixResult: sections.build_fix_section,
    Comparison: sections.build_comparison_section,
    Debate: sections.build_debate_section,
    ClaimCheck: sections.build_claim_check_section,
}
_REPLAY_RESULT_TYPES = (Cause, Blame, Drivers, Experiment, FixResult, ClaimCheck)
_OUTCOMES = {True: "Passed", False: "Failed", None: "No recorded outcome"}


def compose_document(findings: Findings, mask: bool = True) -> Document:
    redactor = Redactor(findings.trace, mask=mask)
    trace = redactor.redact(findings.trace)
    channels = [
        r for r in findings.results if isinstance(r, Beliefs) and r.run_id == findings.trace.id
    ]
    cause = _combine_verdicts(findings)
    results = [
        cause,
        *findings.results,
        *([ChannelAudit.from_results(channels)] if len(channels) > 1 else []),
    ]
    ordered_results = [r for kind in _SECTION_BUILDERS for r in results if isinstance(r, kind)]
    # A fix is diffed against the unmasked trace, so that masks are not reported as edits.
    report_sections = [
        _build_section(r, findings.trace if isinstance(r, FixResult) else trace)
        for r in ordered_results
    ]
    is_replayed = any(isinstance(result, _REPLAY_RESULT_TYPES) for result in ordered_results)
    method_texts = [methods.REPLAY] if is_replayed else []
    method_texts += [section.method for section in report_sections if section.method]
    outcome = _OUTCOMES[trace.passed]
    document = Document(
        title=trace.title,
        outcome=f"{outcome}: {trace.label}" if trace.label else outcome,
        passed=trace.passed,
        verdict=_build_verdict(trace, ordered_results, cause),
        facts=_build_run_facts(findings.trace),
        messages=[],
        opening=trace.opening,
        sections=report_sections,
        methods=list(dict.fromkeys(method_texts)),
        cause=_serialize_cause(cause) if cause else None,
        notes=list(trace.notes),
        is_masked=mask,
    )
    return replace(redactor.redact(document), messages=trace.messages)


def _combine_verdicts(findings: Findings) -> Cause | None:
    decisive = next((r for r in findings.results if isinstance(r, DecisiveStep)), None)
    commitment = next((r for r in findings.results if isinstance(r, Commitment)), None)
    step_count = len(findings.trace.steps)
    for result in (decisive, commitment):
        if result and len(result.rescue) != step_count:
            raise InputError(
                f"The {type(result).__name__} has {len(result.rescue)} steps and trace has "
                f"{step_count}, so it belongs to another run. Pass a result for this trace."
            )
    return Cause(decisive, commitment) if decisive or commitment else None


def _build_section(result: object, trace: Trace) -> Section:
    section = _SECTION_BUILDERS[type(result)](result, trace)
    return replace(
        section,
        tables=[table for table in section.tables if table.rows],
        notes=list(dict.fromkeys(section.notes)),
        figure=section.figure and section.figure.to_plotly_json(),
    )


def _build_verdict(trace: Trace, results: Sequence[object], cause: Cause | None) -> list[str]:
    def get_first_of_type(kind: type) -> list[Any]:
        return [result for result in results if isinstance(result, kind)][:1]

    sentences = [cause.sentence] if cause else [_describe_run_without_cause(trace)]
    if cause and cause.step is not None:
        action = describe_action(trace.steps[cause.step].message, 200)
        sentences.append(
            f"At step {cause.step} the agent {'said' if action[0] == '“' else 'called'} {action}"
        )
    sentences += [drivers.headline for drivers in get_first_of_type(Drivers) if drivers.drivers]
    sentences += [
        f"Fix tested: {fix.final.fix}. {fix.sentence}" for fix in get_first_of_type(FixResult)
    ]
    sentences += [
        f"Evidence: {audit.sentence}" for audit in get_first_of_type(Audit) if audit.passed is False
    ]
    sentences += [
        contrast.headline for item in get_first_of_type(Comparison) for contrast in item.contrasts
    ]
    if cause is None:
        sentences += [
            f"{item.description}: {item.sentence}" for item in get_first_of_type(Experiment)
        ]
        beliefs = get_first_of_type(ChannelAudit) or get_first_of_type(Beliefs)
        sentences += [
            item.sentence
            for item in (*get_first_of_type(Blame), *beliefs, *get_first_of_type(ClaimCheck))
        ]
    else:
        sentences.append(f"Replayed with: {cause.verdict.provenance}.")
    return sentences


def _describe_run_without_cause(trace: Trace) -> str:
    steps = format_count(len(trace.steps), "step")
    if trace.passed:
        return f"This run passed, in {steps}."
    ending = f"ended after {steps}" if trace.passed is None else f"failed after {steps}"
    return f"This run {ending}. No replay has looked for its cause."


def _build_run_facts(trace: Trace) -> dict[str, str]:
    usage = trace.usage
    facts = {
        "File": trace.source,
        "Task": trace.task_id,
        "Model": trace.model,
        "Steps": f"{len(trace.steps):,}",
        "Tool calls": f"{len(trace.calls):,}",
        "Tokens": usage and f"{usage.input_tokens + usage.output_tokens:,}",
        "Cost": usage and usage.cost and format_cost(usage.cost),
        "Run id": trace.id,
    }
    return {name: str(fact) for name, fact in facts.items() if fact}


def _serialize_cause(cause: Cause) -> dict[str, Any]:
    verdict = cause.verdict
    return {
        "status": cause.status,
        "step": verdict.step,
        "candidates": verdict.candidates,
        "confidence": verdict.confidence,
        "label": cause.step_label,
        "commitment_step": cause.commitment_step,
    }
