"""CPU time per model call on a 300-step run and on a 3,000-step run.

Usage: python benchmarks/step_growth.py [function|http]...

The agent takes constant time, and the HTTP server is another process that does not parse requests.
"""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import car_core as car

STEP_COUNTS = (300, 3000)
CALL_COUNT = 3000
SHORT_ROLLOUT_STEPS = 10
TOOL_CALL = {"id": "c", "type": "function", "function": {"name": "get_page", "arguments": "{}"}}
TURN = {"role": "assistant", "content": "Next page.", "tool_calls": [TOOL_CALL]}


def build_trace(step_count):
    messages = [{"role": "user", "content": "Read the wiki."}]
    for _ in range(step_count):
        messages += [dict(TURN), {"role": "tool", "tool_call_id": "c", "content": "words " * 30}]
    return car.Trace.from_messages(messages)


def measure_microseconds_per_call(policy, step_count, rollout_steps):
    """Return the minimum over three jobs, each in a new workspace."""
    trace, rollouts = build_trace(step_count), CALL_COUNT // rollout_steps
    outcome = car.Rules([car.Rule(called="save_page")])
    harness = car.Harness(policy, outcome=outcome, max_steps=step_count)
    intervention, timings = car.do_resample(step_count - rollout_steps), []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as workspace:
            start_time = time.process_time()
            result = car.replay(
                trace, harness, intervention, rollouts=rollouts, workspace=workspace
            )
            timings.append((time.process_time() - start_time) / result.calls * 1e6)
    return min(timings)


async def serve_constant_response():
    body = json.dumps({"choices": [{"message": TURN, "finish_reason": "tool_calls"}]}).encode()

    async def handle_connection(reader, writer):
        with suppress(asyncio.IncompleteReadError):
            while headers := (await reader.readuntil(b"\r\n\r\n")).lower():
                length = re.search(rb"content-length: *(\d+)", headers)
                await reader.readexactly(int(length[1]) if length else 0)
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, limit=2**22)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


@contextmanager
def open_policy(transport):
    if transport == "function":
        yield lambda messages: dict(TURN)
        return
    with subprocess.Popen([sys.executable, __file__, "serve"], stdout=subprocess.PIPE) as server:
        try:
            yield car.Model("openai:constant", f"http://127.0.0.1:{int(server.stdout.readline())}")
        finally:
            server.kill()


def print_measurements(transport):
    with open_policy(transport) as policy:
        for label, rollout_steps in (("whole run", None), ("last 10 steps", SHORT_ROLLOUT_STEPS)):
            short, long = (
                measure_microseconds_per_call(policy, count, rollout_steps or count)
                for count in STEP_COUNTS
            )
            print(f"{transport}, {label}: {short:.0f} µs, {long:.0f} µs, {long / short:.1f}x")


if __name__ == "__main__":
    if sys.argv[1:] == ["serve"]:
        asyncio.run(serve_constant_response())
    for transport in sys.argv[1:] or ("function", "http"):
        print_measurements(transport)
