"""Make sample runs by running their agents."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from car_core.errors import InputError, ProviderError
from car_core.harness import Harness, build_tool_schemas
from car_core.rollout import Plan
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session
from car_core.scenarios.catalogue import import_scenario
from car_core.trace import Trace, Usage, save

_MAX_ATTEMPTS = 200


def create_task_trace(system_prompt: str, request: str, **trace_fields: Any) -> Trace:
    """Return a trace with a system prompt, a user request and no steps."""
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": request}]
    return Trace(messages, **trace_fields)


def generate_runs(initial_trace: Trace, harness: Harness, seed: int = 0) -> Iterator[Trace]:
    """Yield up to `_MAX_ATTEMPTS` independent runs of `initial_trace` under `harness`."""
    initial_trace = replace(initial_trace, tools=build_tool_schemas(initial_trace, harness))
    for trial in range(_MAX_ATTEMPTS):
        replayer = Replayer(initial_trace, harness, Session())
        rollout = run_blocking(
            replayer.session,
            lambda _: replayer.run_rollout(Plan(0), trial, seed),  # noqa: B023 - awaited at once
        )
        if rollout.outcome is None:
            raise ProviderError(f"A sample run could not be finished. {rollout.problem}")
        run = replayer.build_transcript(Plan(0), rollout)
        yield replace(run, trial=trial, usage=None if run.usage == Usage() else run.usage)


def run_trials(initial_trace: Trace, harness: Harness, count: int, seed: int = 0) -> list[Trace]:
    return list(islice(generate_runs(initial_trace, harness, seed), count))


def select_failed_and_passed(runs: Iterator[Trace], name: str, story: str) -> list[Trace]:
    """Return the first failed run in `runs` and the next passed run, both labelled."""
    failed_run = next(run for run in runs if not run.passed)
    passed_run = next(run for run in runs if run.passed)
    subject = name.partition(":")[0]
    return [
        annotate_run(failed_run, name, story),
        annotate_run(
            passed_run, f"{subject}: a passing trial", "The same task, on a run that went well."
        ),
    ]


def annotate_run(run: Trace, name: str, story: str) -> Trace:
    return replace(run, name=name, metadata={**run.metadata, "story": story})


def write_samples(name: str, output_directory: Path, *, use_server: bool = False) -> list[Path]:
    """Run the scenario `name` and write its files to `output_directory`.

    A scenario that needs a real model is skipped unless `use_server` is True.
    """
    scenario = import_scenario(name)
    if getattr(scenario, "NEEDS_SERVER", False) and not use_server:
        return []
    files = {output_directory / file: runs for file, runs in scenario.record().items()}
    for path, runs in files.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            save(runs, path)
        except OSError as error:
            raise InputError(
                f"Cannot write {path}: {error.strerror}. Choose another output directory."
            ) from None
    return list(files)
