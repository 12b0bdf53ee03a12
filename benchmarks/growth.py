"""Measure how a workspace's size, and a job's CPU time and memory, grow with what is stored.

python benchmarks/growth.py [--scales 1 10]

Scale 1 is a 3.3 MB log, and 11,000 stored rollouts. Each job runs in a new process.
"""

import argparse
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call

STEP_COUNT = 20
LOG_BYTES = 3_300_000
STORED_ROLLOUTS = 11_000
ROLLOUTS_PER_RESULT = 1_000


def read_next_page(messages):
    step = sum(message["role"] == "assistant" for message in messages)
    if step == messages[0]["content"].count("page"):
        return make_assistant_message("Done.")
    return make_assistant_message(None, make_tool_call("get_page", {"page": step}, f"call{step}"))


def write_log(path, page_count, page_length):
    """Write a run that reads pages of random hexadecimal text."""
    generator, messages = random.Random(0), [{"role": "user", "content": "page " * page_count}]
    for step in range(page_count):
        content = generator.randbytes(page_length // 2).hex()
        messages.append(read_next_page(messages))
        messages.append({"role": "tool", "tool_call_id": f"call{step}", "content": content})
    car.save(car.Trace.from_messages([*messages, read_next_page(messages)], passed=False), path)


def measure_replay(log_path, directory, rollouts, seeds):
    """Return the CPU seconds and peak megabytes of this process after one replay per seed."""
    harness = car.Harness(
        read_next_page, outcome=car.Rules([car.Rule("submit")]), user="none", version="1"
    )
    trace, start = car.load(log_path)[0], time.process_time()
    for seed in seeds:
        with closing(car.Workspace(directory)) as workspace:
            options = {"rollouts": rollouts, "seed": seed, "workspace": workspace}
            experiment = car.replay(trace, harness, car.do_resample(0), **options)
        assert len(experiment.rollouts[-1].messages) == len(trace.messages) - 1
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def run_in_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def measure_large_run(directory, scale):
    log_path, home = directory / "large.jsonl", directory / "large"
    run_in_process(write_log, log_path, STEP_COUNT, scale * LOG_BYTES // STEP_COUNT)
    log_bytes = log_path.stat().st_size
    for label in ("new", "reused"):
        seconds, peak = run_in_process(measure_replay, log_path, home, 70, [0])
        size = sum(path.stat().st_size for path in home.glob("workspace.*"))
        print(
            f"{log_bytes / 1e6:5.1f} MB log, 70 {label:<6} rollouts: workspace {size / 1e6:.1f} MB "
            f"({size / log_bytes:.2f} times the log), {seconds:.1f} s, {peak:.0f} MB"
        )


def measure_stored_rollouts(directory, count):
    log_path, home = directory / "small.jsonl", directory / f"small{count}"
    write_log(log_path, 2, 100)
    seeds = range(1, count // ROLLOUTS_PER_RESULT + 1)
    run_in_process(measure_replay, log_path, home, ROLLOUTS_PER_RESULT, seeds)
    seconds, peak = run_in_process(measure_replay, log_path, home, 234, [0])
    print(f"702 calls with {count:7,} rollouts stored: {seconds:.2f} s, {peak:.0f} MB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=int, nargs="+", default=[1, 10])
    scales = parser.parse_args().scales
    for scale in scales:
        with tempfile.TemporaryDirectory() as directory:
            measure_large_run(Path(directory), scale)
    with tempfile.TemporaryDirectory() as directory:
        for scale in (0, *scales):
            measure_stored_rollouts(Path(directory), scale * STORED_ROLLOUTS)


if __name__ == "__main__":
    main()
