"""Select the players of the Shapley game: the steps that are neither mechanical nor detours.

A step is mechanical if, once aligned, nearly every redraw from the recorded context makes the
recorded calls. If its wording may matter, it is a player whose wording alone is forced.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from car_core.attribution.step_survey import StepSurvey
from car_core.rollout import Plan, compute_outcome_rate
from car_core.rollout.alignment import Alignment, StepAligner
from car_core.stats.proportions import Rate

_SUFFICIENCY_SAMPLE_SIZES = (8, 20)
"""20 failures of 20 rule out a 14% pass rate at 95%."""
_MAX_P_VALUE = 0.03
"""A false positive only adds players that screening then removes, at a loss of precision."""


@dataclass(frozen=True)
class StepRoles:
    step_count: int
    players: tuple[int, ...]
    alignment: Alignment | None = None
    """None if steps are matched by turn index, where forcing needs no model call."""
    wording_steps: frozenset[int] = frozenset()
    """Players whose calls are mechanical."""
    detours: frozenset[int] = frozenset()
    detours_may_rescue: bool = False
    """Rollouts pass with the decisions forced, and take detours, which a copied prefix lacks."""

    def build_plan(self, held_steps: Collection[int]) -> Plan:
        """Copy the recording up to the first redrawn player, and force the later `held_steps`."""
        start_step = next((s for s in self.players if s not in held_steps), self.step_count)
        if self.detours_may_rescue:
            start_step = 0
        return self.build_plan_from(start_step, held_steps)

    def build_plan_from(self, start_step: int, held_steps: Collection[int]) -> Plan:
        if self.alignment is None:
            return Plan.from_forced_steps([*range(start_step), *held_steps])
        forced_steps = frozenset(step for step in held_steps if step >= start_step)
        # With nothing to force it is a plain redraw, which other estimators share.
        return Plan(start_step, forced_steps, alignment=self.alignment if forced_steps else None)


async def select_players(
    survey: StepSurvey, baseline: Rate, known_decisions: Collection[int] = ()
) -> StepRoles:
    """`survey` has run its pilot. `baseline` is how often the recording passes when rescored."""
    steps = range(len(survey.recorded_turns))
    await survey.run_probes(steps)
    detours = survey.detour_steps - set(known_decisions)
    stable_trials = {
        step: trials
        for step in steps
        if (trials := survey.get_trials(step)).is_stable
        and step not in {*known_decisions, *detours}
    }
    decisions = set(steps) - stable_trials.keys() - detours
    reworded_steps = {
        step
        for step, trials in stable_trials.items()
        if any(turn != survey.recorded_turns[step] for turn in trials.repeats)
    }
    wording_steps = {s for s in reworded_steps if survey.has_recurring_wording(s, stable_trials[s])}
    roles = _build_roles(survey, decisions, wording_steps, detours)
    # The other steps are presumed not to matter. If so, forcing the players repeats the failure.
    presumed_steps = {*reworded_steps - wording_steps, *detours}
    has_detours = _has_detours(survey)
    if presumed_steps or has_detours:
        plan = roles.build_plan_from(0 if has_detours else min(presumed_steps), roles.players)
        if await _passes_above_baseline(survey, plan, baseline):
            roles = _build_roles(survey, decisions | detours, reworded_steps, frozenset())
            return replace(roles, detours_may_rescue=has_detours)
    return roles


def _build_roles(
    survey: StepSurvey, decisions: set[int], wording_steps: set[int], detours: frozenset[int]
) -> StepRoles:
    alignment, patterns = survey.alignment, list(survey.alignment.steps)
    for step in wording_steps:
        turns = survey.recorded_turns[step], *survey.get_trials(step).repeats
        words = frozenset.intersection(*(t.extract_words(alignment.free_parameters) for t in turns))
        patterns[step] = replace(patterns[step], required_words=tuple(sorted(words)))
    alignment = replace(alignment, steps=tuple(patterns))
    is_index_sufficient = all(
        start_step + len(turns) == len(patterns)
        and all(alignment.can_force(step, turn) for step, turn in enumerate(turns, start_step))
        for start_step, turns in survey.finished_redraws
    )
    return StepRoles(
        len(patterns),
        tuple(sorted(decisions | wording_steps)),
        None if is_index_sufficient else alignment,
        frozenset(wording_steps),
        detours,
    )


def _has_detours(survey: StepSurvey) -> bool:
    """Return True if a rollout made the recorded call of a step, but only after other turns."""
    alignment = survey.alignment
    for start_step, turns in survey.finished_redraws:
        aligner, is_in_detour = StepAligner(alignment, start_step), False
        for turn in turns:
            next_step, step = aligner.next_step, aligner.align_turn(turn).step
            if is_in_detour and step == next_step and turn.calls:
                return True
            is_in_detour = step is None
    return False


async def _passes_above_baseline(survey: StepSurvey, plan: Plan, baseline: Rate) -> bool:
    baseline_rate = baseline.value or 0.0
    for size in _SUFFICIENCY_SAMPLE_SIZES:
        rollouts = await survey.collect_rollouts([(plan, index) for index in range(size)])
        rate = compute_outcome_rate(rollouts, True, sequential=False)
        p_value = sum(
            math.comb(rate.trials, hits)
            * baseline_rate**hits
            * (1 - baseline_rate) ** (rate.trials - hits)
            for hits in range(rate.hits, rate.trials + 1)
        )
        if p_value < _MAX_P_VALUE / len(_SUFFICIENCY_SAMPLE_SIZES):
            return True
    return False
