"""Run debates concurrently. Replies are cached on arrival, so rerunning a batch resumes it."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from math import ceil
from statistics import fmean

from car_core.debate.engine import DebateRunner
from car_core.debate.metrics import Metrics, compute_metrics
from car_core.debate.panel import Panel
from car_core.debate.questions import Question, shuffle_stratified
from car_core.debate.records import Debate
from car_core.debate.topics import Topic
from car_core.errors import InputError
from car_core.models import InfrastructureError
from car_core.models.prices import estimate_call_cost
from car_core.rollout import CostEstimate
from car_core.runtime.budget import UsageTotals
from car_core.runtime.execution import iterate_completed
from car_core.runtime.session import Session
from car_core.text import format_count
from car_core.trace import Usage, compute_hash

EXPECTED_TURNS = 2.5
COST_SAMPLE_SIZE = 20
"""The number of topics whose prompts a cost estimate measures."""
_EXPECTED_REPLY_TOKENS = 600


@dataclass(frozen=True, repr=False)
class Batch:
    key: str
    models: tuple[str, str]
    questions: int
    debates: tuple[Debate, ...] = ()
    """The debates that have started, in launch order."""
    notes: tuple[str, ...] = ()
    scripted: bool = False
    spend: UsageTotals = field(default_factory=UsageTotals)

    @cached_property
    def unfinished(self) -> int:
        return self.questions - sum(debate.finished for debate in self.debates)

    @cached_property
    def metrics(self) -> Metrics:
        return compute_metrics(self.debates, self.models, partial=self.unfinished > 0)

    @property
    def initial_accuracy(self) -> float | None:
        return self.metrics.accuracy.initial.value

    @property
    def final_accuracy(self) -> float | None:
        return self.metrics.accuracy.final.value

    @property
    def has_result(self) -> bool:
        return self.unfinished < self.questions

    @property
    def calls(self) -> int:
        return self.spend.calls

    @property
    def sentence(self) -> str:
        accuracy, finished_count = self.metrics.accuracy, self.metrics.debates
        if not finished_count:
            return "No debate has finished yet."
        if not accuracy.final.trials:
            agreed = finished_count - self.metrics.no_consensus.hits
            return (
                f"{agreed:,} of {finished_count:,} debates agreed. "
                "With no known answers, all are opinions."
            )
        verdict = "Debate made no clear difference"
        if self.unfinished:
            verdict = "So far"
        elif accuracy.change.significant:
            verdict = "Debate helped" if accuracy.fixed > accuracy.broken else "Debate hurt"
        return (
            f"{verdict}: {accuracy.initial} right at first and {accuracy.final} in the end, "
            f"over {format_count(accuracy.final.trials, 'question')}."
        )

    @property
    def remarks(self) -> list[str]:
        outages = [debate.outage for debate in self.debates]
        return [*self.notes, *describe_unfinished(self.unfinished, self.questions, outages)]

    def __repr__(self) -> str:
        return f"<Batch: {self.sentence}>"


def describe_unfinished(unfinished: int, total: int, errors: Iterable[str]) -> list[str]:
    if not unfinished:
        return []
    most_common_errors = Counter(filter(None, errors)).most_common(1)
    return [
        f"{unfinished:,} of {total:,} debates are not finished, and do not count as wrong. "
        "Run the same batch again to go on.",
        *(f"{count:,} met an outage. {error}" for error, count in most_common_errors),
    ]


def select_questions(questions: Sequence[Question], limit: int | None, seed: int) -> list[Question]:
    if not questions:
        raise InputError("There are no questions to debate. Give at least one.")
    check_limit(limit)
    return shuffle_stratified(questions, seed)[:limit]


def check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise InputError(f"limit must be at least 1, got {limit}. Omit it to select all items.")


def compute_batch_key(panel: Panel, topics: Sequence[Topic], seed: int) -> str:
    return compute_hash([(topic.id, topic.gold) for topic in topics], panel.fingerprint, seed)


async def debate_batch(
    session: Session, panel: Panel, topics: Sequence[Topic], seed: int = 0
) -> Batch:
    key = compute_batch_key(panel, topics, seed)
    runners: list[DebateRunner] = []

    def launch_debate(topic: Topic) -> Awaitable[Debate]:
        runners.append(DebateRunner(session, panel, topic, seed))
        return runners[-1].run()

    def build_result() -> Batch:
        debates = tuple(runner.debate for runner in runners)
        notes = tuple(dict.fromkeys(note for debate in debates for note in debate.notes))
        return Batch(key, panel.names, len(topics), debates, notes, panel.scripted, session.spend)

    await run_concurrently(session, panel, topics, launch_debate, build_result)
    return build_result()


async def run_concurrently[T](
    session: Session,
    panel: Panel,
    items: Sequence[T],
    launch: Callable[[T], Awaitable[object]],
    build_result: Callable[[], object],
) -> None:
    """Call `launch` on each of `items` with bounded concurrency, and report progress.

    Launching stops once `session.stop_reason` is set, for example by the circuit breaker.
    """

    def get_max_concurrency() -> int:
        # Reduce concurrency near the call limit, so that the started debates can finish.
        default_concurrency, remaining_calls = (
            max(map(session.get_max_concurrency, panel.models)),
            session.calls_left,
        )
        return (
            default_concurrency
            if remaining_calls is None
            else max(1, min(default_concurrency, remaining_calls // 4))
        )

    awaitables = map(launch, takewhile(lambda _: not session.stop_reason, items))
    finished_count = 0
    async for _ in iterate_completed(awaitables, get_max_concurrency):
        finished_count += 1
        session.report_progress(
            build_result,
            finished_count / len(items),
            f"{finished_count:,} of {len(items):,} debates",
        )


def estimate_debate_cost(
    panel: Panel, topics: Sequence[Topic], debate_count: int | None = None, extra_turns: int = 0
) -> CostEstimate:
    """Estimate the cost at `EXPECTED_TURNS` calls per debate, plus `extra_turns`.

    Most debates end at turn 2. The worst case is four turns with one retry each.
    """
    calls = ceil((debate_count or len(topics)) * (EXPECTED_TURNS + extra_turns))
    try:
        lengths = [
            len(DebateRunner(Session(), panel, topic).build_prompt(0))
            for topic in topics[:COST_SAMPLE_SIZE]
        ]
    except InfrastructureError as error:
        raise InputError(str(error)) from None
    reply_tokens = min(panel.max_reply_tokens, _EXPECTED_REPLY_TOKENS)
    usage = Usage(round(fmean(lengths) / 4) + reply_tokens, reply_tokens)
    prices = [estimate_call_cost(model, usage) for model in panel.models]
    known_prices = [price for price in prices if price is not None]
    return CostEstimate(
        calls, calls * fmean(known_prices) if len(known_prices) == len(prices) else None
    )
