"""Load-test the demo tour with concurrent visitors on loopback. Run: python -m benchmarks.demo"""

import argparse
import statistics
import tempfile
from time import perf_counter

import psutil

from tests.support import fault_injection
from tests.support.dashboard import find_free_port
from tests.support.visitor import STAGES, run_concurrent_tours


def main(visitor_count: int) -> None:
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryDirectory() as home:
        process = fault_injection.start_cli(home, "--demo", "--port", port, "--no-browser")
        with fault_injection.wait_for_dashboard(url, process):
            server = psutil.Process(process.pid)
            run_concurrent_tours(url, 1)  # the presenter's session, which also warms up the server
            start_time, start_cpu_seconds = perf_counter(), sum(server.cpu_times()[:2])
            tours = [seconds for _, seconds in run_concurrent_tours(url, visitor_count)]
            print(f"{len(tours)} visitors finished in {perf_counter() - start_time:.1f} s")
            print(
                f"server: {sum(server.cpu_times()[:2]) - start_cpu_seconds:.1f} s of CPU, ", end=""
            )
            print(f"{server.memory_info().rss / 1e6:.0f} MB")
    for stage in STAGES:
        durations = [tour[stage] for tour in tours]
        print(
            f"  {stage}: median {statistics.median(durations):.1f} s, worst {max(durations):.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--visitors", type=int, default=20)
    main(parser.parse_args().visitors)
