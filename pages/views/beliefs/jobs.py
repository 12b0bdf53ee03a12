"""Start the jobs that compute beliefs, and load a run's existing belief results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import streamlit as st

from car_core.beliefs import REPLAY, Beliefs, Question
from car_core.harness import Harness
from car_core.jobs.attribution import load_blame
from car_core.jobs.base import Job
from car_core.jobs.beliefs import ReplayBeliefsJob, ScoreBeliefsJob, load_or_derive_replay_beliefs
from car_core.jobs.beliefs_results import BELIEFS, load_beliefs, load_question
from car_core.jobs.cause import load_cause
from car_core.jobs.replay import load_experiments
from car_core.rollout.cost_estimate import NO_COST, CostEstimate
from car_core.runtime.budget import Budget
from car_core.scenarios import find_sample
from car_core.trace import Trace, compute_hash
from pages.shared.job_lookup import find_job_key
from pages.shared.jobs import start_job
from pages.shared.state import get_app_context

_CACHE_KEY = "beliefs_memory"


@dataclass(frozen=True)
class BeliefContext:
    """A trace with the harness and question that determine its beliefs."""

    trace: Trace
    harness: Harness | None
    question: Question | None

    @classmethod
    def from_trace(cls, trace: Trace, harness: Harness | None) -> BeliefContext:
        scoring_harness = harness if harness and harness.outcome is not None else None
        return cls(trace, scoring_harness, load_question(get_app_context().workspace, trace))

    @property
    def key(self) -> str:
        input_keys = self.harness and self.harness.fingerprint, self.question and self.question.key
        return f"beliefs-{compute_hash(self.trace.id, input_keys)}"

    @property
    def job_key(self) -> str:
        """The key of the current replay or scoring job for these inputs."""
        return find_job_key(self._matches_job) or self.key

    def build_replay_job(self, rollouts: int | None = None) -> ReplayBeliefsJob | None:
        if self.harness is None:
            return None
        return ReplayBeliefsJob(
            self.trace, self.harness, self.question, rollouts, stores_rollouts=not self.is_free
        )

    def _matches_job(self, job: Job[Any]) -> bool:
        if isinstance(job, ReplayBeliefsJob):
            return BeliefContext(job.trace, job.harness, job.question).key == self.key
        return isinstance(job, ScoreBeliefsJob) and any(
            trace.id == self.trace.id
            and (self.question is None or question.key == self.question.key)
            for trace, question in job.questions
        )

    @property
    def is_free(self) -> bool:
        """True for an unmodified scripted sample harness, which may run without confirmation.

        Any other harness may cost money or have side effects.
        """
        sample, harness = find_sample(self.trace), self.harness
        if sample is None or harness is None or not harness.scripted:
            return False
        return harness.fingerprint == sample.harness.fingerprint

    def load_replay_beliefs(self) -> Beliefs | None:
        if (harness := self.harness) is None:
            return None
        load_value = partial(
            load_or_derive_replay_beliefs, get_app_context().workspace, self.trace, harness
        )
        return self._get_cached("replayed", load_value)

    def collect_results(self, job_results: Beliefs | Sequence[Beliefs] = ()) -> list[Beliefs]:
        """Return one result per channel and evaluator.

        `job_results` take precedence over stored ones.
        """
        results = [job_results] if isinstance(job_results, Beliefs) else list(job_results)
        results = [result for result in results if result.run_id == self.trace.id]
        results += load_beliefs(get_app_context().workspace, self.trace, self.harness)
        if all(result.channel != REPLAY for result in results) and (
            replay_result := self.load_replay_beliefs()
        ):
            results.append(replay_result)
        by_label: dict[str, Beliefs] = {}
        for result in results:
            by_label.setdefault(REPLAY if result.channel == REPLAY else result.label, result)
        return list(by_label.values())

    def estimate_cost(self, rollouts: int | None = None) -> CostEstimate:
        return self._get_cached(
            ("forecast", rollouts), partial(self._compute_cost_estimate, rollouts)
        )

    def _compute_cost_estimate(self, rollouts: int | None) -> CostEstimate:
        job = self.build_replay_job(rollouts)
        return job.estimate_cost(get_app_context().workspace) if job else NO_COST

    def _get_cached[T](self, cache_key: object, load_value: Callable[[], T]) -> T:
        """Return `load_value()`, cached in the session under `cache_key`.

        Counting stored rollouts takes one query per step, so the cache is invalidated only when a
        job runs or the stored results change.
        """
        workspace, jobs = get_app_context().workspace, get_app_context().jobs
        if jobs.list_running():
            st.session_state.pop(_CACHE_KEY, None)
            return load_value()
        state = (
            self.key,
            jobs.get(self.job_key),
            BELIEFS.list_entries(workspace, self.trace.id),
            load_experiments(workspace, self.trace, self.harness),
            load_cause(workspace, self.trace, self.harness),
            load_blame(workspace, self.trace, self.harness),
        )
        if (cache_entry := st.session_state.get(_CACHE_KEY)) is None or cache_entry[0] != state:
            cache_entry = st.session_state[_CACHE_KEY] = state, {}
        cached_values: dict[object, T] = cache_entry[1]
        if cache_key not in cached_values:
            cached_values[cache_key] = load_value()
        return cached_values[cache_key]


def start_replay(context: BeliefContext, rollouts: int | None = None) -> None:
    if job := context.build_replay_job(rollouts):
        start_job(job, Budget() if context.is_free else None)


def replay_if_free(context: BeliefContext) -> None:
    if context.is_free and get_app_context().jobs.get(context.job_key) is None:
        stored_results = load_beliefs(get_app_context().workspace, context.trace, context.harness)
        if not any(result.channel == REPLAY and not result.partial for result in stored_results):
            start_replay(context)
