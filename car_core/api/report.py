"""The public `write_report` function."""

import os
from pathlib import Path

from car_core import report
from car_core.api.common import WorkspaceLike, open_optional_workspace
from car_core.errors import InputError
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.trace import Trace


def write_report(
    trace: Trace,
    path: str | os.PathLike[str],
    *results: report.Result,
    workspace: WorkspaceLike = None,
    harness: HarnessLike = None,
    mask: bool = True,
) -> Path:
    """Write a report of `trace`, `results` and the run's stored results. No model is called.

    The extension of `path` selects the format: .html, .md, .json or .csv. With `harness`, its
    evidence rules apply, and results stored under another harness are excluded.
    """
    if not isinstance(trace, Trace):
        raise InputError(
            f"trace must be one Trace, such as car.load(path)[0], got {type(trace).__name__}."
        )
    resolved_harness = None if harness is None else as_harness(harness, trace)
    with open_optional_workspace(workspace) as store:
        return report.save_report(
            report.collect_findings(trace, store, resolved_harness, results), path, mask
        )
