"""The Shapley game of a run: turn coalitions into plans, and rollouts into samples."""

from collections.abc import Collection, Sequence

from car_core.attribution.games import Coalition, CoalitionSample, Game
from car_core.attribution.mechanical import StepRoles
from car_core.attribution.sampler import RolloutSampler
from car_core.attribution.step_survey import PILOT_PLAN
from car_core.rollout import Plan, Rollout
from car_core.rollout.alignment import StepAligner, Turn
from car_core.rollout.plan import FORCED


class StepGame:
    def __init__(
        self, sampler: RolloutSampler, roles: StepRoles, pilot_rollouts: Sequence[Rollout] = ()
    ) -> None:
        """`pilot_rollouts` are the first of `PILOT_PLAN`. They count for the empty coalition."""
        self._sampler, self._roles, self._pilot_rollouts = sampler, roles, pilot_rollouts
        self._free_parameters = roles.alignment.free_parameters if roles.alignment else ()
        self._recorded_turns = [Turn.from_message(s.message) for s in sampler.replayer.trace.steps]
        self._recorded_words = [
            t.extract_words(self._free_parameters) for t in self._recorded_turns
        ]
        self.rollouts = list(pilot_rollouts)
        """The rollouts that sampled at least one turn."""
        self._forcing_count = self._misfit_count = self._unreached_count = 0

    def build_game(self, known_decisions: Collection[int]) -> Game:
        sampler, players = self._sampler, self._roles.players
        return Game(
            len(players),
            self._sample_coalition,
            lambda coalition: sampler.estimate_call_count(self._build_plan(coalition)),
            lambda: sampler.replayer.max_concurrency,
            frozenset(map(players.index, known_decisions)),
            self._can_afford,
            [self._build_sample(PILOT_PLAN, rollout) for rollout in self._pilot_rollouts],
            self._sample_actions,
        )

    @property
    def misfit_share(self) -> float:
        return self._misfit_count / max(self._forcing_count, 1)

    @property
    def unreached_share(self) -> float:
        return self._unreached_count / max(self._forcing_count, 1)

    def _build_plan(self, coalition: Coalition) -> Plan:
        return self._roles.build_plan({self._roles.players[player] for player in coalition})

    def _get_rollout_index(self, plan: Plan, index: int) -> int:
        return index + len(self._pilot_rollouts) if plan == PILOT_PLAN else index

    def _can_afford(self, coalition: Coalition, index: int, reserved_calls: float) -> bool:
        sampler, plan = self._sampler, self._build_plan(coalition)
        is_within_budget = sampler.estimate_call_count(plan) + reserved_calls <= sampler.calls_left
        return not sampler.is_halted and (
            is_within_budget or sampler.is_cached(plan, self._get_rollout_index(plan, index))
        )

    async def _sample_coalition(self, coalition: Coalition, index: int) -> CoalitionSample | None:
        plan = self._build_plan(coalition)
        rollout = await self._sampler.get_rollout(plan, self._get_rollout_index(plan, index))
        if rollout.status == "cut_off":
            return None
        sample = self._build_sample(plan, rollout)
        if plan.start_step < self._sampler.step_count:
            self.rollouts.append(rollout)
        if plan.forced_steps and rollout.outcome:
            self._forcing_count += 1
            # With an alignment, the agent itself proposed an action at that position.
            self._misfit_count += bool(rollout.misfits) and not plan.alignment
            self._unreached_count += bool(sample.unreached)
        return sample

    async def _sample_actions(self, player: int, indices: range) -> list[CoalitionSample]:
        """Redraw one turn per index. A detour says nothing about `player`, so it is omitted."""
        plan = Plan.create_single_turn(self._roles.players[player])
        rollouts = await self._sampler.collect_rollouts(((plan, i) for i in indices), lambda: None)
        return [
            self._build_sample(plan, rollout)
            for rollout in rollouts
            if self._align_turns(plan, rollout)
        ]

    def _align_turns(self, plan: Plan, rollout: Rollout) -> dict[int, tuple[Turn, bool]]:
        """Map each recorded step that `rollout` reached to its turn, and whether it was forced."""
        turns = self._sampler.turns.get((plan.key, rollout.index), ())
        steps: Sequence[int | None] = range(plan.start_step, plan.start_step + len(turns))
        if alignment := self._roles.alignment:
            aligner = StepAligner(alignment, plan.start_step)
            steps = [aligner.align_turn(turn).step for turn in turns]
        return {
            step: (turn, code == FORCED)
            for step, turn, code in zip(steps, turns, rollout.matches, strict=True)
            if step is not None
        }

    def _build_sample(self, plan: Plan, rollout: Rollout) -> CoalitionSample:
        roles, turns = self._roles, self._align_turns(plan, rollout)
        repeated, reworded, unreached, differences = set(), set(), set(), {}
        for player, step in enumerate(roles.players):
            if step < plan.start_step:
                continue
            turn, is_forced = turns.get(step, (None, False))
            is_wording = step in roles.wording_steps
            if step in plan.forced_steps:
                if not (is_forced or is_wording):
                    unreached.add(player)
            elif is_wording and not (turn and self._can_force(step, turn)):
                repeated.add(player)  # forcing it would have changed nothing
            elif turn and self._has_recorded_calls(step, turn):
                words = turn.extract_words(self._free_parameters)
                differences[player] = words ^ self._recorded_words[step]
                if turn.text == self._recorded_turns[step].text and not differences[player]:
                    repeated.add(player)
                elif turn.calls:  # without calls, different text is a different action
                    repeated.add(player)
                    reworded.add(player)
        return CoalitionSample(
            None if rollout.passed is None else float(not rollout.passed),
            rollout.calls,
            frozenset(repeated),
            frozenset(reworded),
            differences,
            frozenset(unreached),
        )

    def _can_force(self, step: int, turn: Turn) -> bool:
        return self._roles.alignment is None or self._roles.alignment.can_force(step, turn)

    def _has_recorded_calls(self, step: int, turn: Turn) -> bool:
        recorded_signature = self._recorded_turns[step].get_signature(self._free_parameters)
        return turn.get_signature(self._free_parameters) == recorded_signature
