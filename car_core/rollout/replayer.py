"""Sample, score and store the rollouts of one trace under one harness."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime
from time import time
from typing import Any

from car_core.errors import CarError
from car_core.file_access import record_access
from car_core.harness import Harness, Judge, Outcome, Rules, Tool
from car_core.harness.model import is_same_model, strip_agent_settings
from car_core.harness.outcome import as_outcome
from car_core.models import (
    AnyModel,
    InfrastructureError,
    JobCancelledError,
    Model,
    as_model,
    get_model_name,
)
from car_core.models.functions import to_infrastructure_error
from car_core.rollout.context import ReplayContext
from car_core.rollout.cost_estimate import CostEstimate, estimate_cost, estimate_rollout_calls
from car_core.rollout.fidelity import FidelityReport
from car_core.rollout.fidelity.checker import FidelityChecker
from car_core.rollout.keys import RolloutKeys
from car_core.rollout.plan import (
    Plan,
    Rollout,
    RolloutStatus,
    build_continued_trace,
    build_rollout_trace,
    get_message_prefix,
)
from car_core.rollout.provenance import Provenance
from car_core.rollout.runner import RolloutRunner
from car_core.runtime.session import Session
from car_core.runtime.store import decode_dataclass, translate_decode_errors
from car_core.trace import Trace, Usage, compute_hash, to_json

Seed = int | str

_MAX_JUDGE_ATTEMPTS = 2


class Replayer:
    """Runs rollouts, each identified by a plan, an index and a seed. Stored ones are reused."""

    def __init__(self, trace: Trace, harness: Harness, session: Session | None = None) -> None:
        self.harness = harness
        self.session = (session or Session()).with_concurrency(harness.concurrency)
        self.context = ReplayContext(trace, harness)
        self.trace = self.context.trace
        """The recording, under the harness's system prompt."""
        self.run_id = trace.id
        self.fidelity = FidelityChecker(trace, self.context, self.session)
        if harness.scripted:
            context = self.context
            self.session.register_scripted(
                [context.policy, context.tool_simulator, context.user_simulator]
            )
        self._keys = None
        if (cache := self.session.store) is not None:
            self._keys = RolloutKeys(
                cache,
                trace,
                harness,
                self._outcome_reads_environment,
                self.context.list_request_changes(),
            )

    @property
    def max_concurrency(self) -> int:
        """The maximum number of concurrent rollouts.

        It increases when a slow synchronous callback moves to the thread pool.
        """
        context, harness, session = self.context, self.harness, self.session
        judge = harness.outcome.model if isinstance(harness.outcome, Judge) else harness.outcome
        functions = [harness.user, *(tool.function for tool in harness.tool_settings.values())]
        models = [context.policy, context.tool_simulator, context.user_simulator, judge]
        parts = [as_model(m) for m in models if m] + [f for f in functions if callable(f)]
        return max(map(session.get_max_concurrency, parts))

    async def run_rollout(self, plan: Plan, index: int = 0, seed: Seed = 0) -> Rollout:
        """Return the stored rollout for `plan`, `index` and `seed`, or sample, score and store it.

        An infrastructure error, a cancellation or a budget limit sets `Rollout.status` and does not
        raise.
        """
        keys, rollout_id = self._keys, self._compute_rollout_id(plan, index, seed)
        storage_key = keys.compute_storage_key(rollout_id, plan.policy) if keys else None
        runner = RolloutRunner(
            self.context, self.session, plan, int(rollout_id[:8], 16), storage_key, self.run_id
        )
        rollout = None
        try:
            self._check_scorable(plan)
            if keys and not keys.are_servers_checked:
                await self.session.await_unless_stopped(keys.check_servers())
            if self.fidelity.is_play_pending and self._can_observe_tools(plan):
                await self.check_fidelity(plan.start_step)
            rollout, is_scored = self._load_rollout(storage_key)
            if rollout and is_scored:
                return rollout
            async with runner:  # an outcome function may read the environment, so score inside
                if rollout is None:
                    with record_access(keys.get_sampling_log(plan.policy) if keys else None):
                        await runner.run()
                    rollout = runner.build_rollout(index, "completed")
                if plan.scored:
                    with record_access(keys.dependencies.outcome[0].log if keys else None):
                        rollout = await self._score_rollout(runner, rollout, rollout_id)
                    rollout = _reject_incomplete_pass(rollout)
            if keys and storage_key:
                if not rollout.reused:
                    rollout = replace(rollout, drawn_at=time())
                keys.dependencies.outcome[0].save_inputs()
                keys.cache.put(storage_key, to_json([keys.scoring_hash, rollout]), self.run_id)
            return rollout
        except InfrastructureError as outage:
            status: RolloutStatus = "inconclusive"
            problem = str(outage)
        except (JobCancelledError, CarError) as error:
            status, problem = "cut_off", ""
            if isinstance(error, CarError):
                self.session.fail(error)
        rollout = rollout or runner.build_rollout(index, status)
        return replace(rollout, status=status, problem=problem, outcome=None)

    async def check_fidelity(self, start_step: int | None = None) -> FidelityReport:
        """Run the fidelity check once. `start_step` limits it to what such rollouts would run."""
        if self.fidelity.is_play_pending:
            # Tool code may cache a file that it reads here, which rollouts then depend on.
            with record_access(self._keys.get_sampling_log(None) if self._keys else None):
                await self.fidelity.play_recording(start_step)
        return self.fidelity.build_report()

    async def score_recording(self, index: int = 0, seed: Seed = 0) -> Rollout:
        """Score the unchanged recording with the harness. A judge is called once per `index`."""
        return await self.run_rollout(Plan(len(self.trace.steps)), index, seed)

    def count_stored(self, plan: Plan, seed: Seed = 0) -> int:
        """Return the number of consecutive stored rollouts of `plan`, starting at index 0."""
        count, keys = 0, self._keys
        while keys and keys.cache.has(
            keys.compute_storage_key(self._compute_rollout_id(plan, count, seed), plan.policy)
        ):
            count += 1
        return count

    def can_resample_observation(self, step: int) -> bool:
        """Return True if a simulator can resample the response to the recorded action at `step`."""
        context, recorded_step = self.context, self.trace.get_step(step)
        if not recorded_step.calls:
            return bool(recorded_step.replies) and context.user_simulator is not None
        tools = [self.harness.tool_settings.get(call.name, Tool()) for call in recorded_step.calls]
        is_simulated = any(t.simulate and t.function is None and t.result is None for t in tools)
        return is_simulated and context.tool_simulator is not None and not self.harness.environment

    def build_transcript(self, plan: Plan, rollout: Rollout) -> Trace:
        """Return a `Trace` of the plan's prefix followed by the messages of `rollout`."""
        prefix = (
            get_message_prefix(self.trace, plan.start_step)
            if plan.context is None
            else plan.context
        )
        run = build_rollout_trace(self.trace, [*prefix, *rollout.messages], rollout.outcome)
        return replace(
            run, model=get_model_name(plan.policy or self.context.policy), usage=rollout.usage
        )

    def estimate_calls_per_rollout(self, start_step: int) -> int:
        return estimate_rollout_calls(self.context, start_step)

    def estimate_cost(
        self, calls: int, start_step: int = 0, *, shares_prefix: bool = True
    ) -> CostEstimate:
        return estimate_cost(self.context, calls, start_step, shares_prefix=shares_prefix)

    def build_provenance(
        self, rollouts: Collection[Rollout], policy_override: AnyModel | None = None
    ) -> Provenance:
        """Summarize how `rollouts` were produced. `policy_override` is an intervention's policy."""
        policy, recorded_model = policy_override or self.context.policy, self.trace.model
        is_model = isinstance(policy, Model)
        problems = Counter(rollout.problem for rollout in rollouts if rollout.problem)
        if isinstance(policy, Model):
            stand_in = not is_same_model(policy.name, recorded_model)
        else:
            stand_in = (
                recorded_model not in (None, get_model_name(policy)) and not self.harness.scripted
            )
        drawn_at = min((r.drawn_at for r in rollouts if r.drawn_at), default=None)
        report = self.fidelity.build_report()
        return Provenance(
            policy=get_model_name(policy),
            scripted=self.harness.scripted and not is_model,
            stand_in=stand_in,
            judge=isinstance(self.harness.outcome, Judge),
            inferred_schemas=is_model and self.trace.tools_inferred,
            rollouts=len(rollouts),
            reused=sum(rollout.reused for rollout in rollouts),
            inconclusive=problems.total(),
            resting_on=dict(Counter(source for r in rollouts for source in r.sources)),
            dropped_settings=tuple(sorted({name for r in rollouts for name in r.dropped_settings})),
            problems=dict(problems.most_common(5)),
            drawn_at=datetime.fromtimestamp(int(drawn_at), UTC).isoformat() if drawn_at else None,
            departures=tuple(finding.label for finding in report.findings if finding.label),
            faithful=report.faithful,
        )

    @property
    def _outcome_reads_environment(self) -> bool:
        outcome = self.harness.outcome
        return callable(outcome) and "environment" in self.session.get_callback(outcome).parameters

    @property
    def _rules(self) -> Rules | None:
        scorer = self.harness.outcome and self.harness.scorer
        return scorer if isinstance(scorer, Rules) else None

    def _can_observe_tools(self, plan: Plan) -> bool:
        return plan.start_step < len(self.trace.steps) and plan.turns != 1

    def _check_scorable(self, plan: Plan) -> None:
        """Raise before any model call if the harness's rules could not score `plan`."""
        if not (plan.scored and self._rules):
            return
        if reason := self._rules.get_withheld_reason(self.trace):
            # Inconclusive rather than an input error, so that a job over many tasks goes on.
            raise InfrastructureError(reason)
        if plan.start_step < len(self.trace.steps):
            self._rules.check_kept_steps({*range(plan.start_step), *plan.forced_steps})

    def _compute_rollout_id(self, plan: Plan, index: int, seed: Seed) -> str:
        """Return the id that seeds the rollout's sampling."""
        return compute_hash(self.run_id, plan.key, seed, index)

    def _load_rollout(self, key: str | None) -> tuple[Rollout | None, bool]:
        """Return the rollout stored under `key`, and whether the current outcome scored it."""
        if key is None or (keys := self._keys) is None:
            return None, False
        with translate_decode_errors():
            if (stored := keys.cache.get_json(key)) is None:
                return None, False
            scoring_hash, data = stored
            nested_fields = {
                "outcome": data["outcome"] and decode_dataclass(Outcome, data["outcome"]),
                "usage": decode_dataclass(Usage, data["usage"]),
                "misfits": tuple(data["misfits"]),
                "dropped_settings": tuple(data.get("dropped_settings", ())),
            }
            rollout = decode_dataclass(Rollout, data | nested_fields | {"reused": True})
        if rollout.drawn_at is None:  # stored by release 0.1, with no record of its inputs
            keys.dependencies.infer_inputs()
        return rollout, scoring_hash == keys.scoring_hash

    async def _score_rollout(
        self, runner: RolloutRunner, rollout: Rollout, rollout_id: str
    ) -> Rollout:
        # Score against the recorded prefix: `Plan.context` changes only the agent's input.
        scorer, run = self.harness.scorer, build_continued_trace(self.trace, rollout)
        if isinstance(scorer, Judge):
            outcome, judge_settings = await self._call_judge(scorer, run, rollout_id)
            call_count = rollout.calls if rollout.reused else rollout.calls + 1
            names = {*rollout.dropped_settings, *(f"the judge's {n}" for n in judge_settings)}
            return replace(
                rollout, outcome=outcome, calls=call_count, dropped_settings=tuple(sorted(names))
            )
        callback = self.session.get_callback(scorer)
        extras: dict[str, Any] = {}
        if "environment" in callback.parameters:
            extras["environment"] = runner.environment_state
        try:
            verdict = await callback(run, **extras)
        except Exception as error:
            raise to_infrastructure_error("outcome function", scorer, error) from error
        return replace(rollout, outcome=as_outcome(verdict, self.harness.pass_score))

    async def _call_judge(
        self, judge: Judge, run: Trace, rollout_id: str, attempt: int = 1
    ) -> tuple[Outcome, tuple[str, ...]]:
        """Return the verdict, and the settings that the judge's model refused."""
        request = judge.build_request(run, int(compute_hash(rollout_id, attempt)[:7], 16))
        key = None
        if self._keys:
            key = compute_hash(
                rollout_id, attempt, judge.fingerprint, request.messages, *self._keys.judge_salt
            )
        model = as_model(judge.model)
        if judge.is_policy_model and isinstance(model, Model):
            model = strip_agent_settings(model)
        reply = await self.session.generate_response(model, request, key, self.run_id)
        try:
            return judge.parse_verdict(reply.text), reply.dropped_settings
        except InfrastructureError:
            if attempt == _MAX_JUDGE_ATTEMPTS:
                raise
            return await self._call_judge(judge, run, rollout_id, attempt + 1)


def _reject_incomplete_pass(rollout: Rollout) -> Rollout:
    """A run that ends on a broken reply must not pass merely because it did nothing wrong."""
    if not rollout.passed or rollout.final_ending == "complete":
        return rollout
    if rollout.final_ending == "empty":  # either the model or its server may be the cause
        raise InfrastructureError(
            "The agent's last reply was empty, so the run cannot count as a pass."
        )
    label = "reply cut off" if rollout.final_ending == "length" else "malformed tool call"
    return replace(rollout, outcome=Outcome(False, label))
