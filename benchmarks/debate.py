"""Measure the accuracy of the claim check, and the CPU overhead of a large batch.

    python benchmarks/debate.py [--agents 20] [--questions 10000] [--labelled LOGS [--labels FILE]]

With `--labelled`, it prints only the trivial baselines on those logs.
"""

import argparse
import random
import time
from collections import Counter

import car_core as car
from car_core.trace import make_assistant_message, make_tool_call

STEPS = 8


def build_planted_failure(error_probabilities):
    """Return a failed trace and a harness whose agent fails only if it is wrong at every step in
    `error_probabilities`.
    """

    def build_action(step, is_wrong):
        return make_assistant_message(
            None, make_tool_call(f"get_{step}", {"wrong": is_wrong}, f"c{step}")
        )

    def sample_action(messages, seed):
        step = len(messages) // 2
        if step == STEPS:
            return "Done."
        return build_action(step, random.Random(seed).random() < error_probabilities.get(step, 0))

    messages = [{"role": "user", "content": "Go."}]
    for step in range(STEPS):
        messages.append(build_action(step, step in error_probabilities))
        messages.append({"role": "tool", "tool_call_id": f"c{step}", "content": "ok"})
    harness = car.Harness(
        sample_action,
        {f"get_{step}": lambda wrong: "ok" for step in range(STEPS)},
        lambda run: not all(run.calls[step].arguments["wrong"] for step in error_probabilities),
    )
    return car.Trace.from_messages(
        [*messages, make_assistant_message("Done.")], passed=False
    ), harness


def measure_verdicts(agent_count):
    counts, calls = Counter(), []
    for seed in range(agent_count):
        rng = random.Random(seed)
        causal_steps = rng.sample(range(STEPS), 1 + seed % 2)
        trace, harness = build_planted_failure(
            {step: rng.uniform(0.1, 0.7) for step in causal_steps}
        )
        for step in range(STEPS):
            check = car.check_claim(trace, harness, step, seed=seed)
            counts["guilty" if step in causal_steps else "innocent", check.verdict] += 1
            calls.append(check.spend.calls)
    print(
        f"Every step of {agent_count} planted agents, {sum(calls) / len(calls):.0f} calls a check:"
    )
    for truth in ("guilty", "innocent"):
        verdict_counts = (
            f"{counts[truth, v]} {v}" for v in ("confirmed", "refuted", "cannot tell")
        )
        print(f"  {truth} steps: {', '.join(verdict_counts)}")


def measure_overhead(question_count):
    def reply_first(messages):
        return (
            "The path through the confounder is blocked. " * 20 + "\nAnswer: yes\nConfidence: 0.9"
        )

    def reply_second(messages):
        return reply_first(messages)

    question_list = [
        car.Question(f"Is {n} odd?", answer=("no", "yes")[n % 2]) for n in range(question_count)
    ]
    start_time = time.process_time()
    batch = car.debate_questions(question_list, [reply_first, reply_second])
    print(
        f"{batch.sentence} {time.process_time() - start_time:.1f} "
        f"s of CPU for {batch.calls:,} calls."
    )


def print_baselines(logs, labels):
    scoreboard = car.score_debate(logs, [lambda messages: "Step: 0"] * 2, labels=labels)
    for score in scoreboard.baselines:
        print(f"{score.method}: step {score.step} of {score.step.runs}, agent {score.agent}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=20)
    parser.add_argument("--questions", type=int, default=10_000)
    parser.add_argument("--labelled")
    parser.add_argument("--labels")
    options = parser.parse_args()
    if options.labelled:
        print_baselines(options.labelled, options.labels)
    else:
        measure_verdicts(options.agents)
        measure_overhead(options.questions)
