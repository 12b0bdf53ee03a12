"""Redraw a run's steps to learn how rollouts align with it, and which of its actions vary."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from car_core.attribution.games.wording import find_recurring_features
from car_core.attribution.sampler import RolloutSampler
from car_core.attribution.step_alignment import Redraw, infer_alignment, is_alignable
from car_core.rollout import Plan, Rollout
from car_core.rollout.alignment import StepAligner, Tools, Turn
from car_core.trace import make_assistant_message, make_tool_call

PILOT_PLAN = Plan(0)
_PILOT_SIZES = (8, 24)
"""Rollouts from step 0. The first few already show whether the run can be aligned."""
_REQUIRED_TRIALS_BY_CHANGE_COUNT = {0: 29, 1: 46}
"""Maps a count of changed redraws to the trials that rule out a 10% change rate at 95%."""
_TRIALS_FOR_OTHER_TOOLS = 20
"""A step that other tools replace gets this many, so that the alignment knows the common ones."""
_MIN_BATCH_SIZE = 4
_MAX_ROUNDS = 10
"""Ends the survey where redraws keep missing a step, which then counts as a decision."""
_MAX_PROBE_TURNS = 8


@dataclass
class StepTrials:
    """What redraws did at one step."""

    repeats: list[Turn] = field(default_factory=list)
    """The turns that made the recorded calls."""
    changes: list[Turn] = field(default_factory=list)

    @property
    def count(self) -> int:
        return len(self.repeats) + len(self.changes)

    @property
    def is_stable(self) -> bool:
        required_count = _REQUIRED_TRIALS_BY_CHANGE_COUNT.get(len(self.changes))
        return required_count is not None and self.count >= required_count


class StepSurvey:
    """Requests the same rollouts whatever is stored, so a resumed job infers the same alignment."""

    def __init__(
        self, sampler: RolloutSampler, on_rollout: Callable[[], None], reserved_calls: float
    ) -> None:
        self._sampler, self._on_rollout, self._reserved_calls = sampler, on_rollout, reserved_calls
        self.recorded_turns = [Turn.from_message(s.message) for s in sampler.replayer.trace.steps]
        self.pilot_rollouts: list[Rollout] = []
        self.is_complete = True
        self._pilot: list[Redraw] = []
        self._probes: list[Redraw] = []
        """Rollouts of a few turns."""
        self._continuations: dict[tuple[int, Tools], Redraw | None] = {}
        """Per step and unexplained tools, one probe that was run to its end."""
        self._request_counts: Counter[str] = Counter()
        self._update_alignment()

    async def run_pilot(self) -> bool:
        """Run rollouts from step 0. Return False if they cannot be aligned with the recording."""
        for size in _PILOT_SIZES:
            # The game uses these rollouts too, so they may spend its reserve.
            requests = [(PILOT_PLAN, index) for index in range(size)]
            rollouts = await self.collect_rollouts(requests, use_reserve=True)
            self.pilot_rollouts = [r for r in rollouts if r.status != "cut_off"]
            self._pilot = [
                self._get_redraw(PILOT_PLAN, rollout)
                for rollout in rollouts
                if rollout.status == "completed"
            ]
            if self.is_complete and not is_alignable(self.recorded_turns, self._pilot):
                return False
        self._update_alignment()
        return True

    async def run_probes(self, steps: Collection[int]) -> None:
        """Redraw `steps` in their recorded context until each is known to be stable or to vary."""
        turn_counts = dict.fromkeys(steps, 1)
        for _ in range(_MAX_ROUNDS):
            missing_counts = {step: self._count_missing_trials(step) for step in sorted(steps)}
            requests = []
            for step, count in missing_counts.items():
                plan = Plan(step, turns=turn_counts[step], scored=False)
                first_index = self._request_counts[plan.key]
                requests += [(plan, first_index + offset) for offset in range(count)]
                self._request_counts[plan.key] += count
            if not (requests and self.is_complete):
                return
            rollouts = await self.collect_rollouts(requests)
            probes = [
                self._get_redraw(plan, rollout)
                for (plan, _), rollout in zip(requests, rollouts, strict=False)
            ]
            self._probes += probes
            await self._continue_unexplained(probes)
            self._update_trials()
            aligned_counts = Counter(p.start_step for p in probes if self._is_aligned(p))
            for step, count in missing_counts.items():
                if count >= _MIN_BATCH_SIZE and 2 * aligned_counts[step] < count:  # mostly detours
                    turn_counts[step] = min(2 * turn_counts[step], _MAX_PROBE_TURNS)

    async def collect_rollouts(
        self, requests: Sequence[tuple[Plan, int]], *, use_reserve: bool = False
    ) -> list[Rollout]:
        reserved_calls = 0 if use_reserve else self._reserved_calls
        rollouts = await self._sampler.collect_rollouts(requests, self._on_rollout, reserved_calls)
        self.is_complete &= sum(r.status != "cut_off" for r in rollouts) == len(requests)
        return rollouts

    @property
    def finished_redraws(self) -> list[Redraw]:
        return [*self._pilot, *filter(None, self._continuations.values())]

    def get_trials(self, step: int) -> StepTrials:
        """Return the trials that show how `step` behaves in its recorded context.

        A later turn of a rollout counts if the calls before it were as recorded. Once such a turn
        differs, the earlier wording may be the cause, so only first turns count.
        """
        first, later = self._first_trials[step], self._later_trials[step]
        if later.changes or self.has_recurring_wording(step, later):
            return first
        return StepTrials(first.repeats + later.repeats, first.changes)

    def has_recurring_wording(self, step: int, trials: StepTrials) -> bool:
        """Return True if the repeats in `trials` differ in more than one-off tokens."""
        free_parameters = self.alignment.free_parameters
        recorded_words = self.recorded_turns[step].extract_words(free_parameters)
        differences = [t.extract_words(free_parameters) ^ recorded_words for t in trials.repeats]
        return bool(find_recurring_features(differences))

    def _count_missing_trials(self, step: int) -> int:
        if step in self.detour_steps:
            return 0
        trials, tools = self.get_trials(step), self.alignment.steps[step].signature.tools
        required_count = _REQUIRED_TRIALS_BY_CHANGE_COUNT.get(len(trials.changes), 0)
        if any(self.alignment.get_signature(turn).tools != tools for turn in trials.changes):
            required_count = max(required_count, _TRIALS_FOR_OTHER_TOOLS)
        # Batches triple, so that a step that varies stops early.
        return max(min(required_count - trials.count, max(2 * trials.count, _MIN_BATCH_SIZE)), 0)

    async def _continue_unexplained(self, probes: Sequence[Redraw]) -> None:
        """Run new kinds of first turn to their end, which shows whether they are detours."""
        plans: dict[tuple[int, Tools], Plan] = {}
        for step, turns in (probe for probe in probes if probe.turns):
            tools, aligner = (
                self.alignment.get_signature(turns[0]).tools,
                StepAligner(self.alignment, step),
            )
            aligned_step = aligner.align_turn(turns[0]).step
            is_omission = aligned_step is not None and self.alignment.steps[step].is_optional
            is_explained = (
                aligned_step == step or is_omission or tools in self.alignment.detour_tools
            )
            if not is_explained and (step, tools) not in self._continuations:
                calls = (
                    make_tool_call(name, arguments, f"call_{step}_{index}")
                    for index, (name, arguments) in enumerate(turns[0].calls)
                )
                action = make_assistant_message(turns[0].text or None, *calls)
                plans.setdefault((step, tools), Plan(step, action=action, scored=False))
        rollouts = await self.collect_rollouts([(plan, 0) for plan in plans.values()])
        for (key, plan), rollout in zip(plans.items(), rollouts, strict=False):
            is_finished = rollout.status == "completed"
            self._continuations[key] = self._get_redraw(plan, rollout) if is_finished else None
        if plans:
            self._update_alignment()

    def _get_redraw(self, plan: Plan, rollout: Rollout) -> Redraw:
        return Redraw(plan.start_step, self._sampler.turns.get((plan.key, rollout.index), ()))

    def _is_aligned(self, probe: Redraw) -> bool:
        aligner = StepAligner(self.alignment, probe.start_step)
        return any(aligner.align_turn(turn).step is not None for turn in probe.turns)

    def _update_alignment(self) -> None:
        inferred = infer_alignment(self.recorded_turns, self.finished_redraws)
        self.alignment, self.detour_steps = inferred.alignment, inferred.detour_steps
        self._update_trials()

    def _update_trials(self) -> None:
        self._first_trials: dict[int, StepTrials] = defaultdict(StepTrials)
        self._later_trials: dict[int, StepTrials] = defaultdict(StepTrials)
        for redraw in (*self._pilot, *self._probes):
            self._record_trials(redraw)

    def _record_trials(self, redraw: Redraw) -> None:
        """Record the turns of `redraw` up to its first change. Detours are not changes."""
        alignment, expected_step, trials = self.alignment, redraw.start_step, self._first_trials
        aligner = StepAligner(alignment, expected_step)
        for turn in redraw.turns:
            signature, step = (
                alignment.get_signature(turn),
                aligner.align_turn(turn).step,
            )
            if step is None:
                # A first turn that could not be run to its end is not known to be a detour.
                is_unknown = self._continuations.get((expected_step, signature.tools), True) is None
                if not is_unknown:
                    continue
            elif step in self.detour_steps:
                continue
            while expected_step in self.detour_steps:
                expected_step += 1
            if step != expected_step or signature != alignment.steps[expected_step].signature:
                trials[expected_step].changes.append(turn)
                return
            trials[expected_step].repeats.append(turn)
            expected_step, trials = expected_step + 1, self._later_trials
