"""Measure the accuracy, cost and calibration of the decisive-step estimator.

python benchmarks/decisive.py [accuracy|stopping|long] [--count N] [--steps N] [--concurrency N]
"""

import argparse
import itertools
import math
import time
from dataclasses import dataclass
from statistics import fmean

from decisive_agents import FAMILIES, Agent, build_long_run, create_agent

import car_core as car

SWEEP_ROLLOUTS = 48
"""The baseline takes this many rollouts from every step, and then the largest difference."""
CONFIDENCE_BINS = (0, 0.3, 0.5, 0.7, 0.9, 0.95, 1.001)
MAX_STOP_ROLLOUTS = 25
"""A random stop comes after at most this many full-length rollouts, so most searches meet it."""


@dataclass
class Trial:
    agent: Agent
    result: car.DecisiveStep

    @property
    def is_right(self):
        return self.result.step in self.agent.get_expected_steps()

    @property
    def is_contained(self):
        return not self.agent.get_expected_steps().isdisjoint(self.result.candidates)

    @property
    def true_drop(self):
        return self.agent.get_drops()[self.result.step]


def run_trials(family, options, has_random_stop=False):
    trials = []
    for index in range(options.count):
        agent = create_agent(family, options.steps, options.seed * 10_000 + index)
        stop_calls = round(agent.rng.uniform(1, MAX_STOP_ROLLOUTS) * options.steps)
        result = car.find_decisive_step(
            *agent.build_inputs(options.concurrency),
            seed=index,
            max_calls=stop_calls if has_random_stop else None,
        )
        trials.append(Trial(agent, result))
    return trials


def format_share(flags):
    flags = list(flags)
    return f"{fmean(flags):.0%}" if flags else "n/a"


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_accuracy(label, trials):
    named = [trial for trial in trials if trial.result.step is not None]
    sweep_calls = sum(trial.agent.count_sweep_calls(SWEEP_ROLLOUTS) for trial in trials)
    print_row(
        label,
        format_share(trial.is_right for trial in trials),
        format_share(trial.result.status == "unsettled" for trial in trials),
        format_share(trial.is_contained for trial in trials),
        format_share(t.result.interval[0] <= t.true_drop <= t.result.interval[1] for t in named),
        f"{fmean(t.result.drop - t.true_drop for t in named):+.2f}" if named else "n/a",
        f"{sweep_calls / sum(trial.agent.call_count for trial in trials):.1f}",
    )


def print_calibration(trials):
    print_row("Stated confidence", "Results", "Mean stated", "Right")
    for low, high in itertools.pairwise(CONFIDENCE_BINS):
        if members := [trial for trial in trials if low <= trial.result.confidence < high]:
            print_row(
                f"{low:.0%} to {high:.0%}",
                len(members),
                f"{fmean(trial.result.confidence for trial in members):.1%}",
                f"{fmean(trial.is_right for trial in members):.1%}",
            )


def measure_accuracy(options, has_random_stop=False):
    columns = "Right", "Unsettled", "Candidates cover", "Interval covers", "Bias of drop"
    print_row("Agent", *columns, "Times fewer calls")
    all_trials = []
    for family in FAMILIES:
        trials = run_trials(family, options, has_random_stop)
        print_accuracy(family, trials)
        all_trials += trials
    print_accuracy("all", all_trials)
    print_calibration(all_trials)


def measure_long_runs(options):
    print_row("Steps", "Right", "Calls", "CPU seconds", "Microseconds per call")
    for length in (100, 1000, 5000):
        trace, harness, expected_step = build_long_run(length)
        start_time = time.process_time()
        result = car.find_decisive_step(trace, harness, seed=options.seed)
        seconds = time.process_time() - start_time
        microseconds = math.ceil(seconds / result.calls * 1e6)
        print_row(
            length, result.step == expected_step, result.calls, f"{seconds:.1f}", microseconds
        )


MEASUREMENTS = {
    "accuracy": measure_accuracy,
    "stopping": lambda options: measure_accuracy(options, has_random_stop=True),
    "long": measure_long_runs,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", nargs="?", choices=MEASUREMENTS, default="accuracy")
    parser.add_argument("--count", type=int, default=20, help="agents per family")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--concurrency", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    MEASUREMENTS[arguments.measurement](arguments)
