"""Measure bias under provider errors, and recovery after SIGKILL.

Run: python -m benchmarks.faults
"""

import argparse
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

import car_core as car
from car_core.runtime import session
from tests.support import fault_injection, refund_agent
from tests.support.server import MockServer


def measure_bias(repeats: int, rollouts: int) -> None:
    session.INITIAL_BACKOFF_SECONDS = (
        0.001  # retry delays affect no result and would dominate the run time
    )
    faulty_results, clean_results = [], []
    for seed in range(repeats):
        with closing(MockServer(fault_injection.create_flaky_handler(0.3, seed))) as server:
            faulty_results.append(fault_injection.replay_with_server(server, rollouts, seed))
        plan = car.do_resample(1)
        clean_results.append(
            car.replay(
                refund_agent.TRACE, refund_agent.make_harness(), plan, rollouts=rollouts, seed=seed
            )
        )
    truth, rates = fault_injection.TRUE_FAILURE_RATE, [result.p_fail for result in faulty_results]
    error = statistics.stdev(rates) / repeats**0.5
    covered = sum(result.interval[0] <= truth <= result.interval[1] for result in faulty_results)
    print(f"30% of requests failing, {repeats} jobs of {rollouts} rollouts; true rate {truth}")
    print(f"  mean estimate {statistics.fmean(rates):.4f} (standard error {error:.4f})")
    print(
        f"  the same seeds with no faults {statistics.fmean(r.p_fail for r in clean_results):.4f}"
    )
    print(f"  intervals that hold the truth: {covered} of {repeats}")
    print(f"  inconclusive rollouts: {sum(result.inconclusive for result in faulty_results)}")


def measure_kill_recovery(count: int) -> None:
    jobs = {
        "replay": ["--step", 1, "--rollouts", 20 * count, "--no-control"],
        "attribute": ["--rollouts", 10 * count],
    }
    for command, options in jobs.items():
        with tempfile.TemporaryDirectory() as directory:
            drill = fault_injection.KillRestartRunner(Path(directory), seed=0)
            result = drill.run_with_kills(command, options, count, max_requests_before_kill=30)
        resent_counts = drill.resent_counts
        print(f"{command}, killed {count} times with {drill.CONCURRENCY} requests in flight")
        print(f"  {result['sentence']}")
        print(f"  requests sent: {sum(map(len, drill.requests_by_process))}")
        print(
            f"  sent again: {sum(resent_counts)}; after any one kill, at most {max(resent_counts)}"
        )
        print(f"  sent twice with no kill between: {drill.duplicate_request_count}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--rollouts", type=int, default=100)
    parser.add_argument("--kills", type=int, default=20)
    arguments = parser.parse_args()
    if arguments.repeats:
        measure_bias(arguments.repeats, arguments.rollouts)
    if arguments.kills:
        measure_kill_recovery(arguments.kills)
