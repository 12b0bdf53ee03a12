"""Run several harnesses on the same tasks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from car_core.comparison.comparing import compare_sides
from car_core.comparison.configurations import (
    Baseline,
    Configuration,
    prepare_full_replay,
    resolve_task_harness,
)
from car_core.comparison.pairing import PAIR_BY_TASK_ID
from car_core.comparison.results import Comparison
from car_core.comparison.scoring import (
    OutcomeRuleMismatchError,
    describe_outcome_rule,
    has_same_outcome_rule,
    with_outcome,
)
from car_core.comparison.sides import MAX_SIDES, Side
from car_core.comparison.tasks import build_task_ids
from car_core.comparison.variants import Variant, as_storable_variant, build_configured_opening
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.models import get_model_name
from car_core.rollout import CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.rollout.scheduler import RolloutBatch, RolloutRequest, estimate_total_cost
from car_core.runtime.session import Session
from car_core.trace import Trace


def check_configurations(
    tasks: Sequence[Trace], configurations: Mapping[str, Configuration]
) -> Baseline:
    """Validate `tasks` and `configurations`, and return the baseline."""
    if not tasks:
        raise InputError("There is no task to run. Load a file of runs first.")
    if not 1 <= len(configurations) <= MAX_SIDES:
        raise InputError(f"Give 1 to {MAX_SIDES} configurations to run, got {len(configurations)}.")
    (first, baseline), *others = configurations.items()
    if isinstance(baseline, Variant):
        raise InputError("The first configuration is the baseline, so it must be a harness.")
    baseline_harness = resolve_task_harness(tasks[0], baseline, baseline)
    for name, other in ((first, baseline_harness), *others):
        if isinstance(other, Variant):
            other.check(baseline_harness, tasks)
        elif (harness := resolve_task_harness(tasks[0], other, baseline)).outcome is None:
            raise OutcomeRuleMismatchError(f"{name} has no outcome rule.")
        elif not has_same_outcome_rule(baseline_harness, harness):
            raise OutcomeRuleMismatchError(f"{first} and {name} have different outcome rules.")
    return baseline


def estimate_sides_cost(
    tasks: Sequence[Trace], configurations: Mapping[str, Configuration], repeats: int
) -> CostEstimate:
    baseline = check_configurations(tasks, configurations)
    return estimate_total_cost(
        (Replayer(task, resolve_task_harness(task, configuration, baseline)), 0, repeats)
        for task in tasks
        for configuration in configurations.values()
    )


async def run_sides(
    session: Session,
    tasks: Sequence[Trace],
    configurations: Mapping[str, Configuration],
    repeats: int,
    seed: int,
) -> Comparison:
    """Run each configuration on each of `tasks` from its opening, `repeats` times."""
    if repeats < 1:
        raise InputError(f"`repeats` must be at least 1, got {repeats}.")
    baseline = check_configurations(tasks, configurations)
    rule, batch = (
        describe_outcome_rule(resolve_task_harness(tasks[0], baseline, baseline)),
        RolloutBatch(session),
    )
    entries: dict[str, list[_PlannedRun]] = {name: [] for name in configurations}
    for task_id, task in zip(build_task_ids(tasks), tasks, strict=True):
        for side_index, (name, configuration) in enumerate(configurations.items()):
            harness = resolve_task_harness(task, configuration, baseline)
            replayer, plan = prepare_full_replay(task, harness, baseline, session)
            opening = replace(
                build_configured_opening(task, harness), task_id=task_id, name=None, source=name
            )
            for index in range(repeats):
                request = batch.add_request(replayer, plan, index, f"compare/{seed}/{side_index}")
                entries[name].append(_PlannedRun(request, opening, harness, rule))

    def build_result() -> Comparison:
        sides = [_build_side(name, configurations[name], entries[name]) for name in entries]
        return compare_sides(sides, PAIR_BY_TASK_ID, session.spend)

    await batch.run(build_result, "Running the tasks")
    return build_result()


class _PlannedRun:
    """A requested run. `run` is None until its rollout finishes."""

    def __init__(
        self, request: RolloutRequest, opening: Trace, harness: Harness, rule: str
    ) -> None:
        self.request, self.opening, self.harness, self._rule = request, opening, harness, rule
        self._run: Trace | None = None

    @property
    def run(self) -> Trace | None:
        if self._run is None and (rollout := self.request.rollout):
            usage = rollout.usage
            full_trace = replace(
                self.opening,
                messages=[*self.opening.messages, *rollout.messages],
                trial=rollout.index,
                usage=usage if usage.input_tokens else None,
                format=None,
                notes=(),
            )
            self._run = with_outcome(full_trace, rollout, self._rule)
        return self._run


def _build_side(name: str, configuration: Configuration, entries: Sequence[_PlannedRun]) -> Side:
    harness = entries[0].harness
    provenance = replace(
        RolloutBatch.build_provenance([entry.request for entry in entries]),
        policy=get_model_name(harness.policy),
        scripted=harness.scripted,
        stand_in=False,
    )
    runs = [entry.run for entry in entries if entry.run]
    pending = [entry.opening for entry in entries if not entry.run]
    return Side(name, runs, pending, provenance, as_storable_variant(configuration))
