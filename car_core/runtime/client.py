"""Send one model's requests, with a concurrency limit, retries and a circuit breaker."""

import asyncio
import random
from contextlib import suppress
from dataclasses import replace
from time import monotonic

from car_core.errors import CarError, ProviderError
from car_core.models.base import (
    Backend,
    InfrastructureError,
    JobCancelledError,
    ModelResponse,
    PromptRejectedError,
    RateLimitError,
    Request,
    RequestAdaptedError,
    ResponseLostError,
    RetryableError,
    ServerUnreachableError,
)
from car_core.models.functions import FunctionModel
from car_core.runtime.budget_tracker import BudgetTracker
from car_core.runtime.cancellation import Cancellation
from car_core.runtime.concurrency import AdaptiveConcurrencyLimiter
from car_core.runtime.cost_meter import CostMeter
from car_core.runtime.prefix_gate import PrefixGate
from car_core.runtime.progress import RetryReporter

MAX_ATTEMPTS = 10
"""About a minute of backoff."""
MAX_RATE_LIMITED_ATTEMPTS = 18
"""About four minutes of backoff. Most rate limits are per minute."""
INITIAL_BACKOFF_SECONDS = 0.25
MAX_RETRY_AFTER_SECONDS = 900.0
BREAKER_REQUESTS = 8
BREAKER_ATTEMPTS = 20

_MAX_ATTEMPTS_IF_NEVER_REACHED = 2
_MAX_BACKOFF_DOUBLINGS = 7
_MAX_ADAPTATIONS = 32
_HEALTH_CHECK_PROMPT = {"role": "user", "content": "Reply with OK."}
_HEALTH_CHECK_TOOL = {
    "type": "function",
    "function": {"name": "ping", "parameters": {"type": "object", "properties": {}}},
}


class ModelClient:
    """`meter` is None for a Python function, which has no price and no server."""

    def __init__(
        self,
        backend: Backend,
        meter: CostMeter | None,
        max_concurrency: int,
        tracker: BudgetTracker,
        cancellation: Cancellation,
        retries: RetryReporter,
    ) -> None:
        self._backend, self._meter = backend, meter
        self._tracker, self._cancellation, self._retries = tracker, cancellation, retries
        self._limiter = AdaptiveConcurrencyLimiter(max_concurrency)
        self._callback = backend.callback if isinstance(backend, FunctionModel) else None
        self._sample_lock, self._health_check_lock = asyncio.Lock(), asyncio.Lock()
        self._prefix_gate = PrefixGate()
        self._success_count = 0
        self._has_reported_cost = False
        self._failed_attempt_counts: list[int] = []
        """The attempt count of each request that started and failed since the last success."""

    @property
    def is_instant(self) -> bool:
        """True if calling the model again is cheaper than storing its response."""
        return self._callback is not None and self._callback.is_instant

    async def send_request(self, request: Request) -> ModelResponse:
        """Raise InfrastructureError if this request fails, and ProviderError if all would."""
        if self._meter is None:
            return await self._send_through_breaker(request)
        async with self._prefix_gate.admit_request(request):
            return await self._send_metered(self._meter, request)

    async def _send_metered(self, meter: CostMeter, request: Request) -> ModelResponse:
        if meter.needs_sample and self._tracker.budget.max_cost is not None:
            # Send one request at a time until a response shows what they cost.
            async with self._sample_lock:
                if meter.needs_sample:
                    return await self._send_through_breaker(request)
        return await self._send_through_breaker(request)

    async def _send_through_breaker(self, request: Request) -> ModelResponse:
        initial_success_count = self._success_count
        try:
            return await self._send_with_retries(request)
        except PromptRejectedError:
            raise
        except InfrastructureError as error:
            if isinstance(error, ServerUnreachableError) or (
                self._is_outage_suspected
                and await self._confirm_outage(request, initial_success_count)
            ):
                fatal_error = ProviderError(str(error))
                # Fail here, before a waiting request takes the lock and is sent.
                self._cancellation.fail(fatal_error)
                raise fatal_error from error.__cause__
            raise

    @property
    def _is_outage_suspected(self) -> bool:
        if self._meter and not self._success_count:
            return True
        # Failures return faster than successes, so discount one failure per in-flight request.
        failures = self._failed_attempt_counts[self._limiter.in_flight :]
        return len(failures) >= BREAKER_REQUESTS and sum(failures) >= BREAKER_ATTEMPTS

    async def _confirm_outage(self, request: Request, initial_success_count: int) -> bool:
        """Return True if a minimal request also fails, so the prompts are not the cause."""
        if self._meter is None:
            return True
        async with self._health_check_lock:
            if self._success_count == initial_success_count:
                try:
                    with suppress(JobCancelledError):
                        await self._send_with_retries(_build_health_check(request))
                except InfrastructureError:
                    return True
        return False

    async def _send_with_retries(self, request: Request) -> ModelResponse:
        attempt, initial_success_count, start_time = 0, self._success_count, monotonic()
        while True:
            attempt += 1
            try:
                response = await self._send_with_adaptations(request)
            except PromptRejectedError:
                raise
            except InfrastructureError as error:
                if attempt >= self._get_max_attempts(error):
                    # If another request succeeded meanwhile, the server is healthy: do not count.
                    if self._success_count == initial_success_count:
                        self._failed_attempt_counts.append(attempt)
                    raise
                delay = _compute_backoff(attempt, error)
                self._retries.report_retry(str(error), monotonic() - start_time, delay)
                await self._cancellation.await_unless_stopped(asyncio.sleep(delay))
            else:
                self._retries.reason = None
                self._success_count += 1
                self._failed_attempt_counts.clear()
                return response

    def _get_max_attempts(self, error: InfrastructureError) -> int:
        if isinstance(error, ServerUnreachableError) and not self._success_count:
            return _MAX_ATTEMPTS_IF_NEVER_REACHED
        if isinstance(error, RateLimitError):
            return MAX_RATE_LIMITED_ATTEMPTS
        return MAX_ATTEMPTS if isinstance(error, RetryableError) else 1

    async def _send_with_adaptations(self, request: Request) -> ModelResponse:
        """Send `request` again at once whenever the backend has removed what the server refuses."""
        for _ in range(_MAX_ADAPTATIONS):
            with suppress(RequestAdaptedError):
                return await self._send_once(request)
        return await self._send_once(request)

    async def _send_once(self, request: Request) -> ModelResponse:
        limiter, tracker, meter, reservation = self._limiter, self._tracker, self._meter, 0.0
        if not limiter.try_acquire():
            await limiter.acquire()
        sent_at = monotonic()
        try:
            if meter:
                reservation = await tracker.reserve_cost(meter, request)
            elif self._has_reported_cost:
                tracker.check_cost_left()
            is_priced = meter is None or meter.has_price
            tracker.count_call(is_priced)
            if self._callback and not self._callback.is_concurrent:
                response = await self._backend.complete(request)
            else:
                response = await self._cancellation.await_unless_stopped(
                    self._call_backend(request)
                )
                limiter.record_success()
            tracker.record_response(meter, request, response, is_priced)
            self._has_reported_cost |= bool(response.usage.cost)
            if request.output_limit and response.ending == "length":
                _check_not_cut_by_cap(request.output_limit, response)
            if response.dropped_settings and meter:
                self._retries.report_dropped_settings(meter.model.model, response.dropped_settings)
            return response
        except ResponseLostError:
            if meter:
                tracker.record_unconfirmed_cost(meter, request)
            raise
        except RateLimitError:
            limiter.record_rate_limit(sent_at)
            raise
        finally:
            limiter.release()
            if reservation:
                tracker.release_cost(reservation)

    async def _call_backend(self, request: Request) -> ModelResponse:
        try:
            return await self._backend.complete(request)
        except CarError:
            raise
        except LookupError, TypeError, AttributeError, ValueError:
            raise ResponseLostError(
                "The server's reply is not a model's reply. Check its URL."
            ) from None


def _build_health_check(request: Request) -> Request:
    """Return a request that needs the same model features as `request`, without its content."""
    tools = [_HEALTH_CHECK_TOOL] if request.tools else []
    settings = {name: value for name, value in request.settings.items() if name != "tool_choice"}
    return replace(
        request,
        messages=[_HEALTH_CHECK_PROMPT],
        tools=tools,
        settings=settings,
        is_health_check=True,
    )


def _check_not_cut_by_cap(output_limit: int, response: ModelResponse) -> None:
    """Raise if the cost cap cut `response`, so that it is neither scored nor stored."""
    if response.usage.output_tokens >= output_limit:
        raise PromptRejectedError(
            f"A reply needed more than the {output_limit:,} tokens that the cost cap reserved for "
            "it. Run again with a higher cap, or set `max_tokens`."
        )


def _compute_backoff(attempt: int, error: InfrastructureError) -> float:
    doublings = min(attempt - 1, _MAX_BACKOFF_DOUBLINGS)
    delay: float = INITIAL_BACKOFF_SECONDS * 2**doublings * random.uniform(0.5, 1)
    if not isinstance(error, RetryableError) or error.retry_after is None:
        return delay
    if error.retry_after > MAX_RETRY_AFTER_SECONDS:
        raise ProviderError(
            f"{error} The server asks for a wait of {error.retry_after / 60:,.0f} minutes. "
            "Run again after that."
        )
    return error.retry_after + delay / 4
