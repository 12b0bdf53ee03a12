"""The jobs that run many debates: a batch of questions, and scoring on labelled runs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from car_core.debate import Batch, Debate, Question, QuestionTopic, RunTopic, Scoreboard, Turn
from car_core.debate.batch import (
    COST_SAMPLE_SIZE,
    compute_batch_key,
    debate_batch,
    estimate_debate_cost,
    select_questions,
)
from car_core.debate.scoring import DebatedRun, LabelledRun, compute_scores, score_runs, select_runs
from car_core.jobs.debate import QUESTIONS_OWNER, PanelJob
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import CostEstimate
from car_core.runtime.budget import UsageTotals
from car_core.runtime.session import Session
from car_core.trace import compute_hash
from car_core.workspace import Workspace


@dataclass(frozen=True)
class BatchListing:
    """A batch's summary, stored separately so that listing batches loads no debates."""

    key: str
    name: str
    models: tuple[str, str]
    questions: int
    finished: int


@dataclass(frozen=True)
class StoredScoreboard:
    """A scoreboard without the text of its runs, which the job supplies on loading."""

    runs: tuple[tuple[str, Debate, tuple[Turn, ...]], ...]
    """For each finished run: its id, its debate and each model's answer alone."""
    unfinished: int
    remarks: tuple[str, ...]
    spend: UsageTotals


BATCHES = ResultKind(
    "debate batch",
    Batch,
    is_partial=lambda batch: batch.unfinished > 0,
    count_samples=lambda batch: batch.questions - batch.unfinished,
)
BATCH_LISTINGS = ResultKind(
    "debate batch listing",
    BatchListing,
    is_partial=lambda listing: listing.finished < listing.questions,
    count_samples=lambda listing: listing.finished,
)
SCOREBOARDS = ResultKind(
    "debate scoreboard",
    StoredScoreboard,
    is_partial=lambda scoreboard: scoreboard.unfinished > 0,
    count_samples=lambda scoreboard: len(scoreboard.runs),
)


@dataclass(frozen=True, eq=False)
class DebateBatchJob(PanelJob[Batch]):
    questions: Sequence[Question]
    name: str
    """The batch's name in the list of stored batches."""
    limit: int | None = None
    """The size of a seeded sample of `questions`, which a larger limit extends."""

    @property
    def key(self) -> str:
        return f"debate-batch/{self._batch_key}"

    def estimate_cost(self) -> CostEstimate:
        return estimate_debate_cost(self.panel, self._topics)

    async def run(self, session: Session) -> Batch:
        self._apply_concurrency(session)
        return await debate_batch(session, self.panel, self._topics, self.seed)

    def save(self, workspace: Workspace, result: Batch) -> None:
        key, finished_count = self._batch_key, BATCHES.count_samples(result)
        BATCHES.save(workspace, key, "", result)
        listing = BatchListing(key, self.name, result.models, result.questions, finished_count)
        BATCH_LISTINGS.save(workspace, QUESTIONS_OWNER, key, listing)

    def load(self, workspace: Workspace) -> Batch | None:
        return load_batch(workspace, self._batch_key)

    @cached_property
    def _topics(self) -> list[QuestionTopic]:
        return list(map(QuestionTopic, select_questions(self.questions, self.limit, self.seed)))

    @cached_property
    def _batch_key(self) -> str:
        return compute_batch_key(self.panel, self._topics, self.seed)


@dataclass(frozen=True, eq=False)
class ScoreDebateJob(PanelJob[Scoreboard]):
    labelled_runs: Sequence[LabelledRun]
    notes: Sequence[str] = ()
    limit: int | None = None

    @cached_property
    def key(self) -> str:
        labels = [(run.trace.id, run.step, run.agent) for run in self._selected_runs]
        return f"debate-scores/{compute_hash(labels, self.panel.fingerprint, self.seed)}"

    def estimate_cost(self) -> CostEstimate:
        topics = [RunTopic(run.trace) for run in self._selected_runs[:COST_SAMPLE_SIZE]]
        return estimate_debate_cost(self.panel, topics, len(self._selected_runs), extra_turns=1)

    async def run(self, session: Session) -> Scoreboard:
        self._apply_concurrency(session)
        return await score_runs(
            session, self.panel, self._selected_runs, seed=self.seed, notes=self.notes
        )

    def save(self, workspace: Workspace, result: Scoreboard) -> None:
        runs = tuple(
            (run.label.trace.id, replace(run.debate, material=""), run.alone) for run in result.runs
        )
        stored = StoredScoreboard(runs, result.unfinished, result.remarks, result.spend)
        SCOREBOARDS.save(workspace, QUESTIONS_OWNER, self.key, stored)

    def load(self, workspace: Workspace) -> Scoreboard | None:
        if (stored := SCOREBOARDS.load(workspace, QUESTIONS_OWNER, self.key)) is None:
            return None
        labels = {run.trace.id: run for run in self._selected_runs}
        runs = tuple(
            DebatedRun(labels[run_id], debate, alone) for run_id, debate, alone in stored.runs
        )
        scores = compute_scores(runs, self.panel.names)
        return Scoreboard(*scores, runs, stored.unfinished, stored.remarks, stored.spend)

    @cached_property
    def _selected_runs(self) -> list[LabelledRun]:
        return select_runs(self.labelled_runs, self.limit, self.seed)


def list_batches(workspace: Workspace) -> list[BatchListing]:
    """Return the listing of every stored batch, newest first."""
    return [entry.value for entry in BATCH_LISTINGS.list_entries(workspace, QUESTIONS_OWNER)]


def load_batch(workspace: Workspace, key: str) -> Batch | None:
    return BATCHES.load_latest(workspace, key)


def delete_batch(workspace: Workspace, key: str) -> None:
    """Delete the batch `key`. Its model replies stay stored, so a rerun makes no calls."""
    workspace.delete_result(QUESTIONS_OWNER, BATCH_LISTINGS.name, key)
    workspace.delete_result(key, BATCHES.name)
