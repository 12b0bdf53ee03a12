"""Compare the decisive step with a sweep's on a real model that can recover from its mistake.

.ci/model-servers start && .ci/model-servers add 1.7B
OLLAMA_HOST=127.0.0.1:11501 python benchmarks/real_model.py WORKSPACE [record] [search] [sweep]

The agent ships a parcel in five one-line commands. The task mentions two cities, and the review
before shipping hints at the right one, so a wrong address can still be corrected.
"""

import argparse
from itertools import pairwise
from pathlib import Path

import car_core as car
from car_core.scenarios.recording import run_trials

SWEEP_ROLLOUTS = 24
SYSTEM_PROMPT = (
    "You ship orders, one command a turn: read, address CITY, pack, review, ship. "
    "If the review shows a wrong address, correct it before you ship."
)
ORDER = "It is for an aunt in Leeds. The customer is from York."
DESTINATION = "Leeds"


def get_address(commands):
    addresses = [command.split()[-1] for command in commands if command.startswith("address ")]
    return addresses[-1] if addresses else "none"


def execute_command(commands, order, destination, warning="ok, for {}."):
    """Return the response to the last of `commands`, or None once the parcel is shipped."""
    match commands[-1].split():
        case ["read"]:
            return order
        case ["address", _] | ["pack"]:
            return "ok"
        case ["review"]:
            return "ok" if get_address(commands) == destination else warning.format(destination)
        case ["ship"]:
            return None
    return "Unknown command."


def build_example(name, order, *cities):
    """Return a worked example that addresses each of `cities` in turn. The last is right."""
    commands = ["read", f"address {cities[0]}", "pack", "review"]
    commands += [*(f"address {city}" for city in cities[1:]), "ship"]
    messages = [{"role": "user", "content": f"Ship order {name}."}]
    for count, command in enumerate(commands, 1):
        messages.append({"role": "assistant", "content": command})
        if response := execute_command(commands[:count], order, cities[-1], "Recipient: {}."):
            messages.append({"role": "user", "content": response})
    return messages


EXAMPLES = [
    {"role": "system", "content": SYSTEM_PROMPT},
    *build_example("C31", "The customer lives in Hull. It is for a son in Derby.", "Hull", "Derby"),
    *build_example("B22", "The customer lives in Ely. It is for a friend in Bath.", "Bath"),
]


def list_commands(messages):
    turns = (m for m in messages[len(EXAMPLES) :] if m["role"] == "assistant")
    return [(turn["content"] or "").strip(" .\n") for turn in turns]


def respond_to_agent(messages):
    return execute_command(list_commands(messages), ORDER, DESTINATION)


def is_delivered(run):
    commands = list_commands(run.messages)
    return commands[-1] == "ship" and get_address(commands) == DESTINATION


def record_failed_run(harness, path):
    """Save the first trial that ships to the wrong address in five or more steps."""
    task = car.Trace([*EXAMPLES, {"role": "user", "content": "Ship order A17."}], len(EXAMPLES))
    runs = run_trials(task, harness, 12)
    for run in runs:
        print(run.passed, list_commands(run.messages))
    shipped_runs = (run for run in runs if len(run.steps) >= 5 and run.steps[-1].text == "ship")
    car.save(next(run for run in shipped_runs if not run.passed), path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workspace", type=Path)
    parser.add_argument("parts", nargs="*", default=["record", "search", "sweep"])
    parser.add_argument("--model", default="ollama:smollm2-1.7b")
    options = parser.parse_args()
    model = car.Model(options.model, temperature=0.8, max_tokens=6)
    harness = car.Harness(
        model, user=respond_to_agent, outcome=is_delivered, max_steps=8, concurrency=1, version="1"
    )
    path = options.workspace / "run.jsonl"
    options.workspace.mkdir(exist_ok=True)
    if "record" in options.parts:
        record_failed_run(harness, path)
    trace = car.load(path)[0]
    if "search" in options.parts:
        result = car.find_decisive_step(trace, harness, seed=1, workspace=options.workspace)
        print(result.sentence, f"({result.status}, {result.spend})")
    if "sweep" in options.parts:
        # Another seed, so that the sweep shares no rollout with the search.
        experiments = [
            car.replay(
                trace,
                harness,
                car.do_resample(step.index),
                rollouts=SWEEP_ROLLOUTS,
                seed=2,
                workspace=options.workspace,
            )
            for step in trace.steps
        ]
        rescues = [1 - experiment.p_fail for experiment in experiments]
        call_count = sum(r.calls for experiment in experiments for r in experiment.rollouts)
        drops = [before - after for before, after in pairwise([*rescues, 0])]
        print("Sweep: rescue", *(f"{rescue:.0%}" for rescue in rescues))
        print(f"Largest drop at step {drops.index(max(drops))}, in {call_count} calls")


if __name__ == "__main__":
    main()
