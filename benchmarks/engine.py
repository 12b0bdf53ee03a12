"""Compare the engine's time and memory with the reference implementation on the same agent.

python -m uv run python benchmarks/engine.py [verdict cpu in_flight long] [--full]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil
from long_agent import LongAgent, build_harness_toml, fetch_peak_concurrency, page, serve_agent

import car_core as car
from car_core.harness_file import build_harness, parse_harness_file

STEPS, SWEEP_ROLLOUTS = 30, 24
DECISIONS = (4, 11, 17, 25)


def run_reference(rollouts, url="", decision=11):
    """Run the reference implementation. Return [calls, wall seconds, CPU seconds]."""
    script = Path(__file__).with_name("engine_reference.py")
    command = [
        os.environ.get("UV") or shutil.which("uv"),
        "run",
        "-q",
        "--no-project",
        "--isolated",
    ]
    command += ["--python", sys.executable]
    command += ["--with", "causal-agent-replay==0.0.1", "python", script]
    command += [*map(str, (STEPS, decision, rollouts)), url]
    return json.loads(subprocess.check_output(command).splitlines()[-1])


def build_trace_and_harness(agent, url=None):
    trace = car.Trace.from_messages(agent.build_recording(), passed=False)
    harness = build_harness(parse_harness_file(build_harness_toml(url or "")), Path.cwd())
    tools = dict.fromkeys(harness.tools, page)
    return trace, replace(harness, tools=tools, policy=harness.policy if url else agent)


def measure_call(function, *arguments, **options):
    start_time, cpu = time.perf_counter(), time.process_time()
    return (
        function(*arguments, **options),
        time.perf_counter() - start_time,
        time.process_time() - cpu,
    )


def measure_verdict(full):
    api, command = [], []
    for decision in DECISIONS:
        with serve_agent(STEPS, decision, 0.1) as url, tempfile.TemporaryDirectory() as directory:
            trace, harness = build_trace_and_harness(LongAgent(STEPS, decision), url)
            result, seconds, _ = measure_call(car.find_commitment, trace, harness)
            api.append(seconds)
            command.append(_measure_cli_verdict(trace, url, Path(directory)))
            print(
                f"  decision at {decision}: step {result.step}, "
                f"{result.calls} calls, {seconds:.1f} s"
            )
    rollouts = SWEEP_ROLLOUTS if full else 1
    with serve_agent(STEPS, 11, 0.1) as url:
        calls, seconds, _ = (
            figure * SWEEP_ROLLOUTS / rollouts for figure in run_reference(rollouts, url)
        )
    workbench_time, extrapolation_note = (
        statistics.fmean(api),
        "" if full else " (1 rollout a step, times 24)",
    )
    print(f"verdict: {workbench_time:.1f} s by API, {statistics.fmean(command):.1f} s by command")
    print(
        f"  reference, one request at a time: {seconds:.0f} s{extrapolation_note}, "
        f"{seconds / workbench_time:.0f}x ours"
    )
    min_seconds = calls * 0.1 / 16
    print(
        f"  its {calls:.0f} calls at 16 in flight could not beat {min_seconds:.0f} s, "
        f"{min_seconds / workbench_time:.1f}x"
    )


def _measure_cli_verdict(trace, url, directory):
    car.save(trace, directory / "run.jsonl")
    (directory / "h.toml").write_text(build_harness_toml(url), encoding="utf-8")
    command = [sys.executable, "-m", "car_core", "attribute", "run.jsonl", "--harness", "h.toml"]
    environment = os.environ | {"CAR_WORKBENCH_HOME": str(directory)}
    options = {"cwd": directory, "env": environment, "capture_output": True, "check": True}
    return measure_call(lambda: subprocess.run([*command, "--no-shapley"], **options))[1]


def measure_cpu(_):
    with serve_agent(STEPS, 11, 0) as server:
        for name, url in (("function", ""), ("HTTP", server)):
            trace, harness = build_trace_and_harness(LongAgent(STEPS, 11), url)
            car.find_commitment(trace, harness)  # warm-up: triggers lazy imports
            runs = [
                measure_call(car.find_commitment, trace, harness, seed=seed) for seed in range(8)
            ]
            workbench_time = sum(run[2] for run in runs) / sum(run[0].calls for run in runs) * 1e6
            calls, _, seconds = run_reference(2, url)
            reference_time = seconds / calls * 1e6
            print(
                f"CPU a call, {name}: {workbench_time:.0f} µs; reference {reference_time:.0f}, "
                f"{reference_time / workbench_time:.1f}x"
            )


def measure_concurrency(_):
    with serve_agent(STEPS, 11, 1.0) as url:
        trace, harness = build_trace_and_harness(LongAgent(STEPS, 11), url)
        concurrent_harness = replace(harness, concurrency=256)
        result, seconds, _ = measure_call(
            lambda: car.replay(trace, concurrent_harness, car.do_resample(26), rollouts=512)
        )
        print(
            f"in flight: {fetch_peak_concurrency(url)}; "
            f"{result.calls} calls of 1 s in {seconds:.1f} s"
        )


def measure_long_runs(_):
    for decision in (30, 250, 470):
        trace, harness = build_trace_and_harness(LongAgent(500, decision))
        result, seconds, _ = measure_call(car.find_commitment, trace, harness)
        print(
            f"500 steps, at {decision}: step {result.step}, {result.calls} calls, {seconds:.1f} s"
        )
    print(f"  peak memory: {_get_peak_memory_bytes() / 1e6:.0f} MB")


def _get_peak_memory_bytes():
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


PARTS = {
    "long": measure_long_runs,
    "cpu": measure_cpu,
    "in_flight": measure_concurrency,
    "verdict": measure_verdict,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--full", action="store_true", help="run the reference whole: 20 minutes")
    arguments = parser.parse_args()
    for name in arguments.parts or PARTS:
        PARTS[name](arguments.full)
