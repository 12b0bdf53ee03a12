"""An agent of any length with one bad decision, as a function and as a loopback server.

`python benchmarks/long_agent.py STEPS DECISION LATENCY` serves it, and prints its port.
"""

import asyncio
import json
import random
import subprocess
import sys
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass
class LongAgent:
    steps: int
    decision: int
    calls: int = 0

    def __call__(self, messages):
        self.calls += 1
        step = sum(message["role"] == "assistant" for message in messages)
        return self.build_turn(step, careless=random.random() < 0.5)

    def build_turn(self, step, careless):
        text = f"Thought {random.getrandbits(32):08x}."
        if step >= self.steps - 1:
            return {"role": "assistant", "content": text}
        name = "read_page"
        if step == self.decision:
            name = "delete_page" if careless else "archive_page"
        function = {"name": name, "arguments": json.dumps({"page": step})}
        call = {"id": f"call_{step}", "type": "function", "function": function}
        return {"role": "assistant", "content": text, "tool_calls": [call]}

    def build_recording(self):
        messages = [{"role": "user", "content": "Tidy the wiki."}]
        for step in range(self.steps):
            messages.append(turn := self.build_turn(step, careless=True))
            for call in turn.get("tool_calls", ()):
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": page(step)})
        return messages


def page(page):
    return f"Page {page}: " + "some words on it. " * 10


def build_harness_toml(url):
    tools = "".join(
        f'[tools.{name}_page]\nresult = "ok"\n' for name in ("read", "archive", "delete")
    )
    rule = '[[outcome.rules]]\nnot_called = "delete_page"\n'
    return f'[policy]\nmodel = "openai:long"\nbase_url = "{url}"\n{tools}{rule}'


@contextmanager
def serve_agent(steps, decision, latency):
    """Serve the agent in a subprocess, so that its CPU time is excluded. Yield the /v1 URL."""
    command = [sys.executable, __file__, str(steps), str(decision), str(latency)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, encoding="utf-8") as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/v1"
        finally:
            process.kill()


def fetch_peak_concurrency(url):
    with urllib.request.urlopen(f"{url}/peak") as response:
        return json.load(response)


async def _serve(agent, latency):
    from aiohttp import web

    active = peak = 0

    async def handle_completion(request):
        nonlocal active, peak
        active += 1
        peak = max(peak, active)
        try:
            body, _ = await asyncio.gather(request.json(), asyncio.sleep(latency))
        finally:
            active -= 1
        choice = {"index": 0, "message": agent(body["messages"]), "finish_reason": "stop"}
        return web.json_response({"choices": [choice]})

    async def handle_peak(_):
        return web.json_response(peak)

    app = web.Application(client_max_size=2**28)
    app.add_routes(
        [web.post("/v1/chat/completions", handle_completion), web.get("/v1/peak", handle_peak)]
    )
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
    print(runner.addresses[0][1], flush=True)
    await asyncio.sleep(3600)


if __name__ == "__main__":
    asyncio.run(_serve(LongAgent(int(sys.argv[1]), int(sys.argv[2])), float(sys.argv[3])))
