"""Debate a trace, optionally adding replay and evidence-ledger findings to the prompt."""

from dataclasses import replace

from car_core.attribution.sampler import RolloutSampler
from car_core.debate.claim_check import find_verdict_quietly
from car_core.debate.engine import run_debate
from car_core.debate.panel import Panel
from car_core.debate.records import Debate
from car_core.debate.topics import RunTopic
from car_core.harness import Harness
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace

_MAX_FINDINGS = 8


async def debate_trace(
    session: Session,
    panel: Panel,
    trace: Trace,
    *,
    problem: str = "",
    evidence: bool = False,
    harness: Harness | None = None,
    seed: int = 0,
) -> Debate:
    """Debate `trace`. If `evidence` is True, the prompt includes the ledger's findings, and also
    the replay result if `harness` is provided.
    """
    topic = RunTopic(trace, problem)
    if evidence:
        replay_findings = (
            await _collect_replay_findings(Replayer(trace, harness, session), seed)
            if harness
            else []
        )
        topic = RunTopic(
            trace, problem, [*replay_findings, *_collect_ledger_findings(trace, harness)]
        )
    debate = await run_debate(session, panel, topic, seed)
    if evidence and harness is None:
        no_harness_note = "This run has no harness, so the evidence held no replay result."
        return replace(debate, notes=(*debate.notes, no_harness_note))
    return debate


async def _collect_replay_findings(replayer: Replayer, seed: int) -> list[str]:
    cause = await find_verdict_quietly(RolloutSampler(replayer, seed))
    return [f"Replay, which redraws a step and reruns the agent from there: {cause.sentence}"]


def _collect_ledger_findings(trace: Trace, harness: Harness | None) -> list[str]:
    from car_core.evidence import audit_run, parse_rules

    rules, kinds = (parse_rules(harness.evidence), harness.kinds) if harness else ((), {})
    result = audit_run(trace, rules, kinds)
    findings = [f"Ledger, step {f.step}: {f.sentence}" for f in result.findings[:_MAX_FINDINGS]]
    if omitted_count := len(result.findings) - len(findings):
        findings.append(f"The ledger has {omitted_count} more findings, which are left out.")
    return [f"Ledger, which checks what each action rested on: {result.sentence}", *findings]
