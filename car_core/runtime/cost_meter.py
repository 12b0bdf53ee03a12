"""Bound the cost of a request before it is sent, and price its response."""

from dataclasses import replace

from car_core.models.base import Model, ModelResponse, Request
from car_core.models.prices import compute_cost, is_free
from car_core.models.settings import get_output_limit
from car_core.trace import Usage, to_json

_MAX_OUTPUT_LIMIT = 128_000
"""The limit of the first request: the most that current models generate."""
_DEFAULT_OUTPUT_LIMIT = 32_000
_MIN_OUTPUT_LIMIT = 8_000
"""A job stops when its cost cap cannot pay for a reply of this length."""
_OUTPUT_LIMIT_MARGIN = 4


class CostMeter:
    """Prices one model's requests from the cost that its server reports, or else its list price."""

    def __init__(self, model: Model) -> None:
        self.model, self.is_free = model, is_free(model)
        self.has_list_price = compute_cost(model, Usage()) is not None
        self.has_response = False
        self._max_reported_cost: float | None = None
        self._max_reported_size = 1
        self._service_tier: str | None = None
        self._max_output_tokens = 0

    @property
    def has_price(self) -> bool:
        return self.has_list_price or self._max_reported_cost is not None

    @property
    def needs_sample(self) -> bool:
        """True until a response has shown whether the server reports a cost."""
        return not (self.is_free or self.has_response)

    def set_output_limit(self, request: Request, unspent_cost: float) -> None:
        """Bound a reply that nothing else limits, well above the longest reply so far."""
        request.output_limit = None
        if self.is_free or not self.has_list_price or get_output_limit(self.model, request):
            return
        limit = _MAX_OUTPUT_LIMIT
        if self.has_response:
            expected_limit = _OUTPUT_LIMIT_MARGIN * self._max_output_tokens
            limit = min(limit, max(_DEFAULT_OUTPUT_LIMIT, expected_limit))
        min_limit = min(limit, max(_MIN_OUTPUT_LIMIT, self._max_output_tokens + 1))
        size, request.output_limit = _measure_prompt(request), limit
        while limit > min_limit and self._compute_max_list_cost(request, size) > unspent_cost:
            request.output_limit = limit = max(min_limit, limit * 3 // 4)

    def estimate_max_cost(self, request: Request, reported_cost_margin: float = 1) -> float:
        """Return the most that `request` should cost, or 0 if nothing is known.

        A list price gives an upper bound, at one input token per byte. Reported costs give only
        an estimate: the highest so far, scaled up for a longer prompt.
        """
        if self.is_free or not (self.has_list_price or self._max_reported_cost):
            return 0.0
        size = _measure_prompt(request)
        reported_cost = (self._max_reported_cost or 0) * max(1, size / self._max_reported_size)
        return max(reported_cost * reported_cost_margin, self._compute_max_list_cost(request, size))

    def price_response(self, request: Request, response: ModelResponse) -> float | None:
        """Set and return the cost of `response`, which is None if it cannot be known."""
        usage, cost = response.usage, response.usage.cost
        self._service_tier = response.service_tier or self._service_tier
        if not request.is_health_check:  # too small to predict the others
            self.has_response = True
            self._max_output_tokens = max(usage.output_tokens, self._max_output_tokens)
            if cost is not None:
                self._max_reported_cost = max(cost, self._max_reported_cost or 0)
            if cost:
                self._max_reported_size = max(_measure_prompt(request), self._max_reported_size)
        # A gateway reports 0 if the upstream provider bills the user's own key.
        if not cost and self.is_free:
            cost = 0.0
        elif not cost and self.has_list_price and (usage.input_tokens or usage.output_tokens):
            cost = compute_cost(
                self.model, usage, response.cache_write_tokens, response.service_tier
            )
        if cost != usage.cost:
            response.usage = replace(usage, cost=cost)
        return cost

    def _compute_max_list_cost(self, request: Request, size: int) -> float:
        if not self.has_list_price:
            return 0.0
        model = self.model
        max_output_tokens = request.output_limit or get_output_limit(model, request) or 0
        choice_count = n if isinstance(n := model.extra.get("n"), int) else 1
        usage = Usage(size, max_output_tokens * choice_count)
        # A cache write can cost more or less than plain input, and an account has a default tier.
        return max(
            compute_cost(model, usage, cache_write_tokens, service_tier) or 0.0
            for cache_write_tokens in (0, size)
            for service_tier in {None, self._service_tier}
        )


def _measure_prompt(request: Request) -> int:
    return len(to_json([request.messages, request.tools]))
