"""The redraws of the decisive step, grouped by their first action."""

from dataclasses import dataclass
from html import escape

from car_core.attribution.verdict import Cause
from car_core.charts.outcomes import build_bar_html
from car_core.stats.proportions import Rate
from car_core.trace import describe_action

_MAX_GROUPS = 4
_MAX_ACTION_LENGTH = 110


@dataclass(frozen=True)
class RedrawRow:
    label: str
    passes: Rate


def build_redraw_rows(cause: Cause) -> list[RedrawRow]:
    """Return the best alternative, the recorded action and the largest other groups.

    The remaining groups are summed in a last row.
    """
    alternative = cause.alternative
    groups = sorted(cause.redraws, key=lambda g: (g is not alternative, not g.is_recorded))
    rows = [
        RedrawRow(
            ("As recorded: " if group.is_recorded else "")
            + describe_action(group.action, _MAX_ACTION_LENGTH),
            group.passes,
        )
        for group in groups
    ]
    if len(rows) <= _MAX_GROUPS:
        return rows
    rates = [row.passes for row in rows[_MAX_GROUPS - 1 :]]
    total = Rate(
        sum(rate.hits for rate in rates),
        sum(rate.trials for rate in rates),
        sum(rate.unknown for rate in rates),
        True,
    )
    return [*rows[: _MAX_GROUPS - 1], RedrawRow(f"{len(rates)} other actions", total)]


def build_redraws_html(cause: Cause) -> str:
    return "".join(
        f'<div class="car-redraw"><b>{row.passes.hits} of {row.passes.trials} passed</b> · '
        f"{escape(row.label)}{build_bar_html(row.passes, 'passed')}</div>"
        for row in build_redraw_rows(cause)
    )
