"""Resolve the harness that replays a run."""

import os
from collections.abc import Callable, Sequence

from car_core.errors import InputError
from car_core.harness import Harness
from car_core.trace import Trace

HarnessLike = Harness | str | os.PathLike[str] | None


def as_harness(harness: HarnessLike, trace: Trace) -> Harness:
    """Resolve `harness` for `trace`. It is a Harness, a file path, or None for a sample run."""
    if not isinstance(trace, Trace):
        raise InputError(
            f"trace must be one Trace, such as car.load(path)[0], got {type(trace).__name__}."
        )
    if harness is None:
        if sample_harness := get_default_harness(trace):
            return sample_harness
        raise InputError(
            "This run needs a harness, which names the model and the outcome rule to replay it "
            "with. Write one, or make one on the dashboard's Setup page, and pass it (--harness)."
        )
    if not isinstance(harness, Harness):
        from car_core.harness_file import load_harness

        harness = load_harness(harness)
    if not trace.metadata:
        return harness
    from car_core.evidence.cases.harness import bind_case

    return bind_case(harness, trace)


def build_baseline(
    runs: Sequence[Trace], harness: Harness, get_harness: Callable[[Trace], Harness | None]
) -> Harness | Callable[[Trace], Harness]:
    """Return `harness`, or a resolver by run if `runs` include evidence cases.

    A case has its own tools and outcome, so its run keeps the harness that `get_harness` returns.
    """
    from car_core.evidence import get_embedded_case

    case_harnesses = {run.id: get_harness(run) for run in runs if get_embedded_case(run)}
    return (lambda run: case_harnesses.get(run.id) or harness) if case_harnesses else harness


def get_default_harness(trace: Trace) -> Harness | None:
    """Return the sample's harness, or None. Samples are matched by content, not by metadata."""
    from car_core.scenarios import find_sample

    sample = find_sample(trace)
    return sample.harness if sample else None
