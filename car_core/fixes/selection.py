"""Select the failed and passed runs that a fix is tested on."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain, zip_longest

from car_core.comparison.pairing import get_task_identity
from car_core.harness import Harness
from car_core.trace import Message, Trace

MAX_FAILED_RUNS, MAX_PASSED_RUNS = 4, 6

_HANDOVER_PATTERN = re.compile("escalat|human|hand_?off|hand_?over|refuse|declin|deny|reject", re.I)


def pick_runs(
    trace: Trace,
    others: Iterable[Trace],
    harness: Harness,
    max_failed: int = MAX_FAILED_RUNS,
    max_passed: int = MAX_PASSED_RUNS,
    outcomes: Mapping[str, bool | None] | None = None,
) -> list[Trace]:
    """Return `trace`, then a diverse selection of the failed and passed runs in `others`.

    Runs with write calls are preferred, because a fix that refuses everything breaks them.
    `outcomes` has, by run id, the verdicts on runs with no recorded outcome.
    """
    pool = [run for run in {r.id: r for r in others}.values() if run.id != trace.id and run.steps]
    has_passed = {run.id: run.passed for run in pool} | dict(outcomes or {})
    failures = _sort_for_diversity([run for run in pool if has_passed[run.id] is False], harness)
    successes = _sort_for_diversity([run for run in pool if has_passed[run.id]], harness)
    return [trace, *failures[: max(max_failed - 1, 0)], *successes[:max_passed]]


def _sort_for_diversity(runs: Sequence[Trace], harness: Harness) -> list[Trace]:
    tasks = _merge_round_robin((get_task_identity(run), run) for run in runs)
    keyed_runs = [(get_write_tools(run.messages[run.opening :], harness), run) for run in tasks]
    return _merge_round_robin(sorted(keyed_runs, key=lambda entry: not entry[0]))


def _merge_round_robin(keyed_runs: Iterable[tuple[Hashable, Trace]]) -> list[Trace]:
    groups: dict[Hashable, list[Trace]] = defaultdict(list)
    for key, run in keyed_runs:
        groups[key].append(run)
    return list(filter(None, chain.from_iterable(zip_longest(*groups.values()))))


def get_write_tools(messages: Sequence[Message], harness: Harness) -> frozenset[str]:
    """Return the names of the called tools that may write, excluding handover tools."""
    names = {call["function"]["name"] for m in messages for call in m.get("tool_calls") or ()}
    return frozenset(
        name
        for name in names
        if harness.get_tool_kind(name) in ("write", "unknown")
        and not _HANDOVER_PATTERN.search(name)
    )
