"""Measure Shapley values on agents that diverge, and on decisions made in the wording alone.

python -m benchmarks.shapley [diverging|wording] [--count N] [--steps N] [--seed N]
"""

import argparse
import math
from statistics import fmean

import car_core as car
from benchmarks.shapley_agents import DIVERGING_AGENTS, WORDING_SCENARIOS, DivergingAgent, Style

MAX_INNOCENT_BLAME = 0.08
HEADER = "| Agent | RMSE on forks | Margin | Covers | No innocent step blamed |"


def print_row(name, agents, saving, players="decisions"):
    """The budget is the paper's 64 antithetic permutation pairs, divided by `saving`."""
    forks, innocent_checks = [], []
    for agent in agents:
        step_count, expected = len(agent.trace.steps), agent.compute_shapley_values()
        max_calls = 64 * step_count * (step_count + 1) // saving
        blame = car.shapley(
            agent.trace, agent.build_harness(), players=players, max_calls=max_calls
        )
        for step in agent.forks:
            (low, high), error = blame.intervals[step], blame.values[step] - expected[step]
            forks.append((error**2, (high - low) / 2, low <= expected[step] <= high))
        others = (value for step, value in enumerate(blame.values) if step not in agent.forks)
        innocent_checks.append(max(map(abs, others)) <= MAX_INNOCENT_BLAME)
    square, margin, coverage = map(fmean, zip(*forks, strict=True))
    print(
        f"| {name} | {math.sqrt(square):.3f} | {margin:.3f} | {coverage:.0%} "
        f"| {fmean(innocent_checks):.0%} |",
        flush=True,
    )


def create_agents(scenario, style, options):
    seeds = range(options.seed * 10_000, options.seed * 10_000 + options.count)
    return [DivergingAgent(scenario, style, options.steps, seed) for seed in seeds]


def measure_diverging(options):
    for name, (scenario, style) in DIVERGING_AGENTS.items():
        print_row(name, create_agents(scenario, style, options), saving=5)


def measure_wording(options):
    for name, scenario in WORDING_SCENARIOS.items():
        agents = create_agents(scenario, Style("wording", detour_rate=0), options)
        print_row(f"wording, {name}", agents, saving=8)


if __name__ == "__main__":
    parts = {"diverging": measure_diverging, "wording": measure_wording}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--count", type=int, default=8, help="agents of each kind")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    print(HEADER)
    for part in [parts[arguments.part]] if arguments.part else parts.values():
        part(arguments)
