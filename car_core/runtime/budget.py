"""A job's call and cost limits, and its accumulated usage."""

from dataclasses import dataclass

from car_core.defaults import DEFAULT_MAX_COST, DefaultCap
from car_core.errors import InputError
from car_core.text import format_count

UNKNOWN_COST = "cost unknown"
UNPRICED_MAX_CALLS = 10_000
"""The call cap beside the default `max_cost`, if prices are unknown and `max_calls` is None."""


@dataclass(frozen=True)
class Budget:
    max_calls: int | None = None
    """Every request counts: the agent's, a simulator's, a judge's, and each retry."""
    max_cost: float | None = DEFAULT_MAX_COST
    """In US dollars."""

    def __post_init__(self) -> None:
        if any(limit is not None and not limit >= 0 for limit in (self.max_calls, self.max_cost)):
            raise InputError("A cap on calls or cost cannot be negative. Give 0 or more.")

    @property
    def is_cost_explicit(self) -> bool:
        """True if the user set `max_cost`, even to the default's value."""
        return self.max_cost is not None and not isinstance(self.max_cost, DefaultCap)

    def describe(self, is_priced: bool = True) -> str:
        """Describe the caps in force. If not `is_priced`, include the fallback call cap."""
        caps = [] if self.max_cost is None else [_format_cap(self.max_cost)]
        if self.max_calls is not None:
            caps.append(format_count(self.max_calls, "call"))
        elif caps and not is_priced and not self.is_cost_explicit:
            caps.append(f"{UNPRICED_MAX_CALLS:,} calls")
        return f"cap {' or '.join(caps)}" if caps else "no cap"


@dataclass(frozen=True)
class UsageTotals:
    calls: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0.0
    unpriced_calls: int = 0
    """The number of requests with an unknown price. `cost` excludes them."""

    def __str__(self) -> str:
        parts = [format_count(self.calls, "call")]
        if tokens := self.input_tokens + self.output_tokens:
            parts.append(f"{tokens:,} tokens ({self.cached_tokens:,} cached)")
        if not self.unpriced_calls:
            parts.append(format_cost(self.cost))
        elif self.cost:
            parts.append(f"{format_cost(self.cost)}, plus {self.unpriced_calls:,} of unknown cost")
        else:
            parts.append(UNKNOWN_COST)
        return " · ".join(parts)


def _format_cap(max_cost: float) -> str:
    return f"${max_cost:,.2f}" if round(max_cost, 2) == max_cost else f"${max_cost:g}"


def format_cost(cost: float) -> str:
    return "under $0.01" if 0 < cost < 0.005 else f"${cost:,.2f}"
