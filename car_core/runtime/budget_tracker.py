"""Enforce a job's caps before each request, and total what it spends."""

import asyncio
from typing import NoReturn

from car_core.errors import InputError
from car_core.models.base import JobCancelledError, ModelResponse, Request
from car_core.runtime.budget import UNPRICED_MAX_CALLS, Budget, UsageTotals
from car_core.runtime.cancellation import Cancellation
from car_core.runtime.cost_meter import CostMeter
from car_core.trace import Usage

_REPORTED_COST_MARGIN = 4
"""Reported costs are no upper bound, so a request reserves this multiple of its estimate. Near the
cap, that leaves one request in flight.
"""
_COST_DIGITS = 9
"""Sums are rounded to this many decimals, so that floating-point error decides nothing."""


class BudgetTracker:
    def __init__(self, budget: Budget, cancellation: Cancellation) -> None:
        self.budget, self._cancellation = budget, cancellation
        self.calls = 0
        self._usage, self._unpriced_calls = Usage(), 0
        self._unpriced_function_calls = 0  # no fallback call cap applies to these
        self._max_function_cost = 0.0  # the highest cost that a Python function has reported
        self._reserved_cost = 0.0
        self._unconfirmed_cost = 0.0  # of requests that may have been billed an unknown amount
        self._reservation_released = asyncio.Event()

    @property
    def spend(self) -> UsageTotals:
        usage = self._usage
        tokens = usage.input_tokens, usage.cached_tokens, usage.output_tokens
        unpriced_calls = self._unpriced_calls + self._unpriced_function_calls
        return UsageTotals(self.calls, *tokens, usage.cost or 0.0, unpriced_calls)

    async def reserve_cost(self, meter: CostMeter, request: Request) -> float:
        """Reserve and return the maximum cost of `request`, waiting for other reservations to end.

        Raises JobCancelledError if it cannot fit under the cap.
        """
        if (max_cost := self.budget.max_cost) is None:
            return 0.0
        self._check_cap_enforceable(meter)
        while True:
            unspent_cost = max_cost - (self._usage.cost or 0) - self._unconfirmed_cost
            meter.set_output_limit(request, unspent_cost)
            if not (reservation := meter.estimate_max_cost(request, _REPORTED_COST_MARGIN)):
                return 0.0
            available_cost = round(unspent_cost - self._reserved_cost, _COST_DIGITS)
            is_alone = self._reserved_cost <= 0
            required_cost = meter.estimate_max_cost(request) if is_alone else reservation
            if round(required_cost, _COST_DIGITS) <= available_cost:
                reservation = round(min(reservation, available_cost), _COST_DIGITS)
                self._reserved_cost = round(self._reserved_cost + reservation, _COST_DIGITS)
                return reservation
            if is_alone or self._cancellation.reason:
                self._cancel_request()
            self._reservation_released.clear()
            await self._reservation_released.wait()

    def check_cost_left(self) -> None:
        """Raise JobCancelledError if the cap is spent. A function's cost has no prior bound."""
        max_cost = self.budget.max_cost
        if max_cost is not None and round(self._usage.cost or 0, _COST_DIGITS) >= max_cost:
            self._cancel_request()

    def release_cost(self, reservation: float) -> None:
        self._reserved_cost = round(self._reserved_cost - reservation, _COST_DIGITS)
        self._reservation_released.set()

    def count_call(self, is_priced: bool) -> None:
        """Count a request that is about to be sent, or raise JobCancelledError."""
        max_calls, call_count = self.budget.max_calls, self.calls
        if max_calls is None and not is_priced and self.budget.max_cost is not None:
            max_calls, call_count = UNPRICED_MAX_CALLS, self._unpriced_calls
        if self._cancellation.reason or (max_calls is not None and call_count >= max_calls):
            self._cancel_request()
        if self._max_function_cost and self.budget.max_cost is not None:
            next_total = (self._usage.cost or 0) + self._max_function_cost
            if round(next_total, _COST_DIGITS) > self.budget.max_cost:
                self._cancel_request()
        self.calls += 1
        if not is_priced:
            self._unpriced_calls += 1

    def record_response(
        self, meter: CostMeter | None, request: Request, response: ModelResponse, was_priced: bool
    ) -> None:
        """Add `response` to the totals. `was_priced` is the value that `count_call` was given."""
        if meter is not None:
            has_cost = meter.price_response(request, response) is not None
            if has_cost != was_priced:
                self._unpriced_calls += -1 if has_cost else 1
            if not has_cost:
                self.record_unconfirmed_cost(meter, request)
        elif response.usage.cost:
            self._max_function_cost = max(self._max_function_cost, response.usage.cost)
        usage = response.usage
        if usage.input_tokens or usage.output_tokens or usage.cost:
            self._usage += usage

    def record_unpriced_function_call(self) -> None:
        self._unpriced_function_calls += 1

    def record_unconfirmed_cost(self, meter: CostMeter, request: Request) -> None:
        """Count the maximum cost of `request` against the cap, because its bill is unknown."""
        self._unconfirmed_cost += meter.estimate_max_cost(request)

    def _check_cap_enforceable(self, meter: CostMeter) -> None:
        budget = self.budget
        if meter.has_price or not budget.is_cost_explicit or budget.max_calls is not None:
            return
        if meter.has_response or budget.max_cost == 0:
            raise InputError(
                f"The cost cap cannot be enforced, because the price of {meter.model.model} is "
                "unknown. Give the model `prices` in the harness, or also set a call cap "
                "(`max_calls`, --max-calls, or Caps on a page)."
            )

    def _cancel_request(self) -> NoReturn:
        self._cancellation.mark_over_budget()
        raise JobCancelledError
