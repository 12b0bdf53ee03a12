"""Have two models debate a question or a run, test their claim, and score them."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from car_core.api.common import WorkspaceLike, run_job
from car_core.api.conversion import run_and_convert
from car_core.debate import (
    Batch,
    ClaimCheck,
    Debate,
    Panel,
    Question,
    Scoreboard,
    label_runs,
    load_questions,
)
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import InputError
from car_core.importers import load
from car_core.jobs.debate import ClaimCheckJob, DebateQuestionJob, DebateRunJob
from car_core.jobs.debate_batch import DebateBatchJob, ScoreDebateJob
from car_core.jobs.harnesses import HarnessLike, as_harness, get_default_harness
from car_core.models import ModelLike
from car_core.runtime.budget import Budget
from car_core.trace import Trace

PathLike = str | os.PathLike[str]


def debate_question(
    question: str | Question,
    models: Sequence[ModelLike],
    *,
    extractor: ModelLike | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Debate], None] | None = None,
    redraw: bool = False,
) -> Debate:
    """Have `models` debate one yes-or-no question. `extractor` handles unparseable replies."""
    job = DebateQuestionJob(Panel.from_models(models, extractor), _as_question(question), seed=seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def debate_questions(
    questions: PathLike | Sequence[str | Question],
    models: Sequence[ModelLike],
    *,
    limit: int | None = None,
    extractor: ModelLike | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Batch], None] | None = None,
    redraw: bool = False,
) -> Batch:
    """Debate each of `questions`, a list or a CLadder file. With a `workspace`, it resumes."""
    panel, name = Panel.from_models(models, extractor), "Questions"
    if isinstance(questions, str | os.PathLike):
        name, questions = Path(questions).name, load_questions(questions)
    job = DebateBatchJob(panel, list(map(_as_question, questions)), name, limit, seed=seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def debate_run(
    trace: Trace,
    models: Sequence[ModelLike],
    *,
    problem: str = "",
    evidence: bool = False,
    harness: HarnessLike = None,
    extractor: ModelLike | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Debate], None] | None = None,
    redraw: bool = False,
) -> Debate:
    """Have `models` debate which step caused the failure. Verify the answer with `check_claim`.

    `problem` describes the failure to the debaters. With `evidence`, they also receive the ledger's
    findings and, if there is a harness, the replay's.
    """
    if not isinstance(trace, Trace):
        raise InputError(
            f"trace must be one Trace, such as car.load(path)[0], got {type(trace).__name__}."
        )
    panel = Panel.from_models(models, extractor)
    resolved_harness = get_default_harness(trace) if harness is None else as_harness(harness, trace)
    job = DebateRunJob(panel, trace, problem, evidence, resolved_harness, seed=seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def check_claim(
    trace: Trace,
    harness: HarnessLike,
    claim: Debate | int,
    *,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    redraw: bool = False,
) -> ClaimCheck:
    """Test by replay whether `claim`, a step index or a debate's answer, caused the failure."""
    resolved_harness, step = (
        as_harness(harness, trace),
        claim.step if isinstance(claim, Debate) else claim,
    )
    if step is None:
        raise InputError("claim is a debate that ended on no step. Pass a step index instead.")
    job = ClaimCheckJob(trace, resolved_harness, [step], seed)
    return run_and_convert(
        job, lambda results: results[0], Budget(max_calls, max_cost), workspace, redraw=redraw
    )


def score_debate(
    runs: PathLike | Sequence[Trace],
    models: Sequence[ModelLike],
    *,
    labels: PathLike | None = None,
    limit: int | None = None,
    extractor: ModelLike | None = None,
    seed: int = 0,
    max_calls: int | None = None,
    max_cost: float | None = DEFAULT_MAX_COST,
    workspace: WorkspaceLike = None,
    on_progress: Callable[[Scoreboard], None] | None = None,
    redraw: bool = False,
) -> Scoreboard:
    """Score `models` on Who&When logs, or on tau-bench runs with AgentRx's `labels`."""
    panel = Panel.from_models(models, extractor)
    traces = load(runs) if isinstance(runs, str | os.PathLike) else runs
    job = ScoreDebateJob(panel, *label_runs(traces, labels), limit, seed=seed)
    return run_job(job, Budget(max_calls, max_cost), workspace, on_progress, redraw=redraw)


def _as_question(question: str | Question) -> Question:
    if not isinstance(question, str | Question):
        raise InputError(
            f"question must be a str or a Question, got {type(question).__name__}. "
            "Read files with load_questions."
        )
    return Question(question) if isinstance(question, str) else question
