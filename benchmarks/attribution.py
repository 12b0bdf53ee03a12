"""Measure estimator accuracy on synthetic agents, and interval coverage after early stopping.

python benchmarks/attribution.py [commitment|slopes|shapley|stopping|long] [--count N] [--steps N]
"""

import argparse
import asyncio
import math
import random
import time
from statistics import fmean

import psutil
from attribution_agents import (
    FAILURE_SCENARIOS,
    Agent,
    create_conjunctive_scenario,
    create_slope_scenario,
)

import car_core as car
from car_core.attribution.commitment import find_commitment
from car_core.attribution.shapley import estimate_blame
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.runtime.session import Session


def create_agents(scenario, options):
    return [Agent(scenario, options.steps, options.seed * 10_000 + n) for n in range(options.count)]


def measure_commitment(options):
    sweep_calls = 12 * options.steps * (options.steps + 1)
    print("| Agent | Right | Wrong step | Unsettled | Candidates cover | Times fewer calls |")
    for name, scenario in FAILURE_SCENARIOS.items():
        rows = []
        for agent in create_agents(scenario, options):
            result, correct = (
                car.find_commitment(agent.build_trace(), agent.build_harness()),
                agent.get_expected_steps(),
            )
            is_wrong = result.step is not None and result.step not in correct
            covers = not correct.isdisjoint(result.candidates)
            is_unsettled = result.status == "unsettled"
            rows.append((result.step in correct, is_wrong, is_unsettled, covers, agent.calls))
        *shares, calls = map(fmean, zip(*rows, strict=True))
        print(
            f"| {name} |", *(f"{share:.0%} |" for share in shares), f"{sweep_calls / calls:.1f} |"
        )


def measure_shapley(options):
    paper_calls = 64 * options.steps * (options.steps + 1)
    print("| Agent | RMSE | RMSE on forks | Margin on forks | Covers | Times fewer calls |")
    for name, scenario in FAILURE_SCENARIOS.items():
        errors, forks, calls = [], [], []
        for agent in create_agents(scenario, options):
            blame, truth = (
                car.shapley(agent.build_trace(), agent.build_harness(), players="all"),
                agent.compute_shapley_values(),
            )
            errors += [(value - true) ** 2 for value, true in zip(blame.values, truth, strict=True)]
            for step in agent.forks:
                low, high = blame.intervals[step]
                covers = low - 1e-9 <= truth[step] <= high + 1e-9
                forks.append(((blame.values[step] - truth[step]) ** 2, (high - low) / 2, covers))
            calls.append(agent.calls)
        square, margin, covered = map(fmean, zip(*forks, strict=True))
        print(
            f"| {name} | {math.sqrt(fmean(errors)):.3f} | {math.sqrt(square):.3f} | {margin:.3f} "
            f"| {covered:.0%} | {paper_calls / fmean(calls):.1f} |"
        )


def run_until_stopped(agent, estimator, after_calls):
    """Run `estimator` and stop it after `after_calls` calls.

    Up to 16 rollouts are in flight, and short ones finish before long ones.
    """
    session = Session()

    async def sample_action(messages, seed):
        await asyncio.sleep(0)
        if agent.calls >= after_calls:
            session.stop()
        return agent.sample_action(messages, seed)

    harness = agent.build_harness(policy=sample_action)
    return run_blocking(
        session, lambda _: estimator(Replayer(agent.build_trace(), harness, session))
    )


def measure_early_stopping(options):
    rng = random.Random(options.seed)
    rescue_coverage, candidates, shapley_coverage, claims = [], [], [], []
    for scenario in FAILURE_SCENARIOS.values():
        for agent in create_agents(scenario, options):
            result = run_until_stopped(agent, find_commitment, rng.randint(4, 40) * agent.length)
            probed = [(step, rate.interval) for step, rate in enumerate(result.rescue) if rate]
            rescue_coverage += [
                low <= round(agent.compute_rescue_probability(step), 9) <= high
                for step, (low, high) in probed
            ]
            candidates.append(not agent.get_expected_steps().isdisjoint(result.candidates))
            claims.append((result.confidence, result.step in agent.get_expected_steps()))
            agent.calls, truth = 0, agent.compute_shapley_values()
            blame = run_until_stopped(
                agent,
                lambda replayer: estimate_blame(replayer, players="all"),
                rng.randint(5, 80) * agent.length,
            )
            for step in agent.forks:
                low, high = blame.intervals[step]
                shapley_coverage.append(low - 1e-9 <= truth[step] <= high + 1e-9)
    print(
        f"After a stop at a random moment, 95% rescue intervals cover {fmean(rescue_coverage):.1%},"
    )
    print(
        f"candidates {fmean(candidates):.1%}, and Shapley intervals "
        f"on forks {fmean(shapley_coverage):.1%}."
    )
    print_calibration(claims)


def print_calibration(claims):
    """Print pairs of a stated confidence and whether the answer was right, in bins."""
    print("| Stated confidence | Jobs | Mean stated | Right |")
    for low, high in ((0, 0.5), (0.5, 0.8), (0.8, 0.95), (0.95, 1)):
        if bin_claims := [claim for claim in claims if low < claim[0] <= high]:
            mean_confidence, correct = map(fmean, zip(*bin_claims, strict=True))
            print(
                f"| {low:.0%} to {high:.0%} | {len(bin_claims)} | "
                f"{mean_confidence:.0%} | {correct:.0%} |"
            )


def measure_slopes(options):
    """Measure calibration on slopes, at the end of the search and after a random stop."""
    rng, length = random.Random(options.seed), options.steps
    scenarios = {
        "2% per step": create_slope_scenario(length, 0.02),
        "4% per step": create_slope_scenario(length, 0.04),
        "a mistake, then 3% per step": create_slope_scenario(length, 0.03, length // 4),
    }
    stopped_claims, stopped_coverage = [], []
    print("| Agent | Settled | Wrong | Mean stated | Ranges | Cover | Mean steps | Mean calls |")
    for name, scenario in scenarios.items():
        claims, ranges, calls = [], [], []
        for agent in create_agents(scenario, options):
            expected, (exact,) = agent.get_expected_steps(), agent.get_expected_steps(0.1, 0.1)
            result = car.find_commitment(agent.build_trace(), agent.build_harness())
            calls.append(agent.calls)
            if result.status != "unsettled":
                claims.append((result.confidence, result.step not in expected))
            if result.step_range:
                first, last = result.step_range
                ranges.append((first <= exact <= last, last - first + 1))
            agent.calls = 0
            result = run_until_stopped(agent, find_commitment, rng.randint(4, 40) * length)
            stopped_claims.append((result.confidence, result.step in expected))
            if result.step_range:
                stopped_coverage.append(result.step_range[0] <= exact <= result.step_range[1])
        print(
            f"| {name} | {len(claims)} | {sum(is_wrong for _, is_wrong in claims)} "
            f"| {fmean(confidence for confidence, _ in claims):.0%} | {len(ranges)} "
            f"| {sum(covers for covers, _ in ranges)} | {fmean(size for _, size in ranges):.1f} "
            f"| {fmean(calls):.0f} |"
        )
    print(f"After a stop, {sum(stopped_coverage)} of {len(stopped_coverage)} ranges cover.")
    print_calibration(stopped_claims)


def measure_long_runs(options):
    print("| 500 steps | Status | Right | Calls | CPU seconds | Process MB |")
    scenarios = {"two mistakes": create_conjunctive_scenario(0.5, 0.5)}
    scenarios |= {
        name: FAILURE_SCENARIOS[name] for name in ("wording alone", "rescue 20%", "no rescue")
    }
    for name, scenario in scenarios.items():
        agent, start_time = Agent(scenario, 500, options.seed), time.process_time()
        result = car.find_commitment(agent.build_trace(), agent.build_harness())
        size, seconds = psutil.Process().memory_info().rss / 1e6, time.process_time() - start_time
        is_right = result.step in agent.get_expected_steps()
        cells = name, result.status, is_right, f"{agent.calls:,}", round(seconds), round(size)
        print("|", *(f"{cell} |" for cell in cells))


if __name__ == "__main__":
    parts = {
        "commitment": measure_commitment,
        "slopes": measure_slopes,
        "shapley": measure_shapley,
        "stopping": measure_early_stopping,
        "long": measure_long_runs,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    parser.add_argument("--count", type=int, default=8, help="agents of each kind")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    for part in (
        [parts[arguments.part]]
        if arguments.part
        else (measure_commitment, measure_slopes, measure_shapley, measure_early_stopping)
    ):
        part(arguments)
        print()
