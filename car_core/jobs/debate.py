"""The jobs that debate one question or one run, and that test a debate's claim by replay."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from car_core.debate import ClaimCheck, Debate, Panel, Question, QuestionTopic, RunTopic
from car_core.debate.batch import estimate_debate_cost
from car_core.debate.claim_check import check_steps, estimate_check_calls
from car_core.debate.engine import compute_debate_key, run_debate
from car_core.debate.records import MAX_TURNS
from car_core.debate.trace_debate import debate_trace
from car_core.errors import InputError
from car_core.harness import Harness
from car_core.jobs.base import Job
from car_core.jobs.result_kind import ResultKind
from car_core.rollout.cost_estimate import CostEstimate
from car_core.rollout.replayer import Replayer
from car_core.runtime.session import Session
from car_core.trace import Trace, compute_hash
from car_core.workspace import Workspace

QUESTIONS_OWNER = "questions"
"""The owner of the stored results that belong to no run."""


def _count_check_samples(check: ClaimCheck) -> int:
    """Count the scored rollouts of the two arms. The search for the cause alone counts as one."""
    return check.redrawn.trials + check.kept.trials or min(1, check.cause.verdict.rollouts)


DEBATES = ResultKind(
    "debate",
    Debate,
    is_partial=lambda debate: not debate.finished,
    count_samples=lambda debate: MAX_TURNS if debate.finished else len(debate.turns),
)
CLAIM_CHECKS = ResultKind(
    "claim check",
    ClaimCheck,
    is_partial=lambda check: check.partial,
    count_samples=_count_check_samples,
)


@dataclass(frozen=True, eq=False)
class PanelJob[T](Job[T]):
    """A job whose requests go to the models of a debate panel."""

    panel: Panel
    seed: int = field(default=0, kw_only=True)
    concurrency: int | None = field(default=None, kw_only=True)
    """Requests in flight per model. It does not affect the result, so it is in no key."""

    title = "Debating"

    def _apply_concurrency(self, session: Session) -> None:
        if self.concurrency is not None:
            session.concurrency = self.concurrency


@dataclass(frozen=True, eq=False)
class DebateQuestionJob(PanelJob[Debate]):
    question: Question

    @property
    def key(self) -> str:
        return f"debate-question/{self._result_key}"

    def estimate_cost(self) -> CostEstimate:
        return estimate_debate_cost(self.panel, [QuestionTopic(self.question)])

    async def run(self, session: Session) -> Debate:
        self._apply_concurrency(session)
        return await run_debate(session, self.panel, QuestionTopic(self.question), self.seed)

    def save(self, workspace: Workspace, result: Debate) -> None:
        DEBATES.save(workspace, QUESTIONS_OWNER, self._result_key, result)

    def load(self, workspace: Workspace) -> Debate | None:
        return DEBATES.load(workspace, QUESTIONS_OWNER, self._result_key)

    @cached_property
    def _result_key(self) -> str:
        return compute_debate_key(self.panel, QuestionTopic(self.question), self.seed)


@dataclass(frozen=True, eq=False)
class DebateRunJob(PanelJob[Debate]):
    trace: Trace
    problem: str = ""
    evidence: bool = False
    harness: Harness | None = None
    """Used only with `evidence`."""

    @property
    def key(self) -> str:
        return f"debate-run/{self._result_key}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        estimate = estimate_debate_cost(self.panel, [RunTopic(self.trace, self.problem)])
        if self.evidence and self.harness:
            estimate += ClaimCheckJob(self.trace, self.harness, []).estimate_cost()
        return estimate

    async def run(self, session: Session) -> Debate:
        self._apply_concurrency(session)
        return await debate_trace(
            session,
            self.panel,
            self.trace,
            problem=self.problem,
            evidence=self.evidence,
            harness=self.harness,
            seed=self.seed,
        )

    def save(self, workspace: Workspace, result: Debate) -> None:
        DEBATES.save(workspace, self.trace.id, self._result_key, result)

    def load(self, workspace: Workspace) -> Debate | None:
        return DEBATES.load(workspace, self.trace.id, self._result_key)

    @cached_property
    def _result_key(self) -> str:
        key = compute_debate_key(self.panel, RunTopic(self.trace, self.problem), self.seed)
        if self.evidence:  # the findings are unknown before the job runs
            return compute_hash(key, "evidence", self.harness and self.harness.fingerprint)
        return key


@dataclass(frozen=True, eq=False)
class ClaimCheckJob(Job[list[ClaimCheck]]):
    """Tests whether each of `steps` caused the failure."""

    trace: Trace
    harness: Harness
    steps: Sequence[int]
    seed: int = 0

    title = "Testing the claim"

    @property
    def key(self) -> str:
        inputs_hash = compute_hash(list(self.steps), self.seed)
        return f"claim-check/{self.trace.id}/{self.harness.fingerprint}/{inputs_hash}"

    @property
    def runs(self) -> Sequence[Trace]:
        return [self.trace]

    def estimate_cost(self) -> CostEstimate:
        replayer = Replayer(self.trace, self.harness)
        return replayer.estimate_cost(estimate_check_calls(replayer, self.steps))

    async def run(self, session: Session) -> list[ClaimCheck]:
        return await check_steps(Replayer(self.trace, self.harness, session), self.steps, self.seed)

    def save(self, workspace: Workspace, result: list[ClaimCheck]) -> None:
        for check in result:
            key = self._build_result_key(check.step)
            CLAIM_CHECKS.save(workspace, self.trace.id, key, check, self.harness)

    def load(self, workspace: Workspace) -> list[ClaimCheck] | None:
        keys = map(self._build_result_key, self.steps)
        checks = (CLAIM_CHECKS.load(workspace, self.trace.id, key, self.harness) for key in keys)
        return [check for check in checks if check] or None

    def _build_result_key(self, step: int) -> str:
        return f"{step}/{self.seed}"


@dataclass(frozen=True)
class CheckedDebate:
    debate: Debate
    checks: Sequence[ClaimCheck] = ()

    @property
    def has_result(self) -> bool:
        return self.debate.has_result


@dataclass(frozen=True, eq=False)
class CheckedDebateJob(Job[CheckedDebate]):
    """A debate and then the check of the steps that it blames, under one budget."""

    debate_job: DebateRunJob
    harness: Harness

    title = "Debating and testing the claim"

    @property
    def key(self) -> str:
        return f"checked-{self.debate_job.key}/{self.harness.fingerprint}"

    @property
    def runs(self) -> Sequence[Trace]:
        return self.debate_job.runs

    def estimate_cost(self) -> CostEstimate:
        """Assume that the middle step is blamed."""
        job = self.debate_job
        check_job = self._build_check_job([len(job.trace.steps) // 2])
        # The check reuses the decisive-step search that the evidence needs.
        return replace(job, evidence=False).estimate_cost() + check_job.estimate_cost()

    async def run(self, session: Session) -> CheckedDebate:
        debate = await self.debate_job.run(session)
        if debate.blamed_steps:
            try:
                checks = await self._build_check_job(debate.blamed_steps).run(session)
                return CheckedDebate(debate, checks)
            except InputError as error:
                session.fail(error)  # the debate is still returned and stored
        return CheckedDebate(debate)

    def save(self, workspace: Workspace, result: CheckedDebate) -> None:
        self.debate_job.save(workspace, result.debate)
        self._build_check_job(result.debate.blamed_steps).save(workspace, list(result.checks))

    def load(self, workspace: Workspace) -> CheckedDebate | None:
        if (debate := self.debate_job.load(workspace)) is None:
            return None
        checks = self._build_check_job(debate.blamed_steps).load(workspace)
        return CheckedDebate(debate, checks or ())

    def _build_check_job(self, steps: Sequence[int]) -> ClaimCheckJob:
        return ClaimCheckJob(self.debate_job.trace, self.harness, steps, self.debate_job.seed)


def load_debates(workspace: Workspace, trace: Trace | None) -> list[Debate]:
    """Return the debates about `trace`, or about questions if it is None, newest first."""
    debates: dict[str, Debate] = {}
    for entry in DEBATES.list_entries(workspace, trace.id if trace else QUESTIONS_OWNER):
        debate = entry.value
        # Jobs with equal findings store the same debate under different keys.
        if not debates.setdefault(debate.key, debate).finished and debate.finished:
            debates[debate.key] = debate
    return list(debates.values())


def load_checks(
    workspace: Workspace, trace: Trace, harness: Harness | None
) -> dict[int, ClaimCheck]:
    """Return the newest complete check of each step, or else its newest partial one."""
    checks = [entry.value for entry in CLAIM_CHECKS.list_entries(workspace, trace.id, harness)]
    checks.sort(key=CLAIM_CHECKS.is_partial)
    return {check.step: check for check in reversed(checks)}
