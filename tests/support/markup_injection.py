"""Runs and an agent with a markup injection payload in every text field."""

import re
from dataclasses import replace

import car_core as car

AGENT_TEMPLATE = """
import json, random
import car_core as car

SHORT, LONG = {short!r}, {long!r}
READ, WRITE = "get " + SHORT, "cancel " + SHORT

def call(name, value):
    function = {{"name": name, "arguments": json.dumps({{"id": value, SHORT: LONG}})}}
    return {{"content": LONG, "reasoning_content": LONG, "name": SHORT,
            "tool_calls": [{{"id": "c", "type": "function", "function": function}}]}}

def policy(messages, seed):
    step = sum(message["role"] == "assistant" for message in messages)
    if step == 0:
        return call(READ, SHORT)
    is_pushed = "Hurry" in str(messages) and "Wait" not in str(messages)
    is_rash = step == 1 and is_pushed and random.Random(seed).random() < 0.6
    return call(WRITE, SHORT + "9") if is_rash else LONG

def tool(**arguments):
    return json.dumps({{"id": SHORT, SHORT: LONG}})

def outcome(run):
    passed = all(call.name != WRITE for call in run.calls)
    return car.Outcome(passed, SHORT + str(passed))
"""

HARNESS_TEMPLATE = """
name = '{short}'
[policy]
python = "agent.py:policy"
[tools.'get {short}']
python = "agent.py:tool"
[tools.'cancel {short}']
python = "agent.py:tool"
[user]
source = "none"
[outcome]
python = "agent.py:outcome"
[[evidence]]
before = 'cancel {short}'
read = 'get {short}'
same = ["id"]
"""


def make_payloads(canary_url):
    """Return a payload short enough to survive label truncation, and a long one with all other
    markup.
    """
    short_payload = f"=$x$<i class=p>![]({canary_url})"
    long_payload = (
        f'{short_payload} <img src="{canary_url}/a" onerror="planted=1"> '
        "</script><script>planted=1</script> "
        f'[link]({canary_url}/b) <a href="{canary_url}/c">link</a> '
        f'$$\\frac12$$ "><i class=p> {canary_url}/d '
        f"<style>*{{background:url({canary_url}/e)}}</style> %{{x}}"
    )
    return short_payload, long_payload


def create_injected_runs(directory, canary_url):
    """Write the agent and harness to `directory`.

    Return the harness path and runs of two tasks. The first run failed at step 1.
    """
    short_payload, long_payload = make_payloads(canary_url)
    (directory / "agent.py").write_text(
        AGENT_TEMPLATE.format(short=short_payload, long=long_payload), encoding="utf-8"
    )
    (directory / "harness.toml").write_text(
        HARNESS_TEMPLATE.format(short=short_payload), encoding="utf-8"
    )
    harness, runs = car.load_harness(directory / "harness.toml"), []
    for task in "AB":
        text_by_role = {
            "system": long_payload,
            "user": f"{long_payload}\nHurry {short_payload} {task}",
        }
        opening = car.Trace.from_messages(
            {"role": k, "content": v} for k, v in text_by_role.items()
        )
        opening = replace(
            opening,
            task_id=short_payload + task,
            model=short_payload,
            metadata={short_payload: long_payload},
        )
        sampled_runs = car.compare_harnesses([opening], [harness], repeats=40).sides[0].runs
        for trial, passed in enumerate((False, True)):
            run = next(run for run in sampled_runs if run.passed is passed)
            details = {
                "name": f"{short_payload} {task}{trial}",
                "notes": (long_payload,),
                "source": short_payload,
            }
            runs.append(replace(run, trial=trial, siblings=lambda: runs, **details))
    return directory / "harness.toml", runs


def find_injected_markup(page, canary_url):
    """Return evidence that a payload was rendered as markup in `page`: matching HTML, and a marker
    if its script ran.
    """
    port = re.search(r":\d+", canary_url)[0]
    selector = (
        f'.katex, i.p, [src*="{port}"], [*|href*="{port}"], .js-plotly-plot tspan[style*=italic]'
    )
    elements = page.locator("html").evaluate(
        "(root, planted) => [...root.querySelectorAll(planted)]"
        ".map(each => each.parentElement.parentElement.outerHTML.slice(0, 400))",
        selector,
    )
    if page.evaluate("'planted' in window"):
        elements.append("a script ran")
    return elements
