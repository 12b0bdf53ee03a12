"""Time the importers on a 4 MB and a 200 MB file, or feed them damaged files.

python benchmarks/importers.py [TAU_BENCH_FILE] [--fuzz FILES] [--seeds FOLDER]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.importers import checks, logs

MEASURE_SCRIPT = """
import resource, sys, time
from car_core.importers import read_path
start, cpu = time.perf_counter(), time.process_time()
runs = len(read_path(sys.argv[1]).runs)
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e6
print(f"{runs:>6,} runs  {time.perf_counter() - start:6.2f} s  "
      f"{time.process_time() - cpu:6.2f} s CPU  {peak:6,.0f} MB at peak")
"""


def generate_runs():
    """Generate runs with about the message count and size of tau-bench runs."""
    run = logs.make_tau_run()
    system, user_message, *turns = run["traj"]
    turns[1]["content"] = json.dumps([{"scan": index, "depot": "Oslo"} for index in range(50)])
    return [run | {"traj": [system | {"content": "Be exact. " * 600}, *[user_message, *turns] * 6]}]


def write_runs(path, runs, size, as_lines):
    with path.open("w", encoding="utf-8") as file:
        written_size = task = 0
        while written_size < size:
            text = json.dumps(runs[task % len(runs)] | {"task_id": task})
            written_size += file.write(text + "\n" if as_lines else ("," if task else "[") + text)
            task += 1
        file.write("" if as_lines else "]")


def measure_import(source_path):
    runs = json.loads(source_path.read_bytes()) if source_path else generate_runs()
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "runs.json")
        for megabytes, as_lines in ((4, False), (200, False), (200, True)):
            write_runs(path, runs, megabytes * 10**6, as_lines)
            print(f"{megabytes:>3} MB {'lines' if as_lines else 'list '}", end=" ", flush=True)
            subprocess.run([sys.executable, "-c", MEASURE_SCRIPT, path], check=True)


def run_fuzzer(file_count, seeds):
    valid_logs = list(logs.make_files_by_format().values())
    if seeds:
        paths = (path for path in sorted(seeds.rglob("*")) if path.suffix != ".md")
        valid_logs = [p.read_bytes() for p in paths if p.is_file() and p.stat().st_size < 150_000]
    loaded_count, max_seconds = 0, 0.0
    for seed in range(file_count):
        damaged = checks.corrupt_data(valid_logs[seed % len(valid_logs)], random.Random(seed))
        start = time.process_time()
        loaded_count += checks.try_import(damaged)
        max_seconds = max(max_seconds, time.process_time() - start)
    print(
        f"{file_count:,} damaged files: {loaded_count:,} gave runs, "
        f"{file_count - loaded_count:,} a message, none a"
    )
    print(f"traceback. The slowest took {max_seconds:.2f} s of CPU.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="tau-bench runs to repeat")
    parser.add_argument("--fuzz", type=int, metavar="FILES", help="how many damaged files to read")
    parser.add_argument("--seeds", type=Path, metavar="FOLDER", help="valid logs to corrupt")
    arguments = parser.parse_args()
    run_fuzzer(arguments.fuzz, arguments.seeds) if arguments.fuzz else measure_import(
        arguments.file
    )
