"""Check the comparison's error rates by simulation: `python benchmarks/comparison.py [SCALE]`.

SCALE multiplies the number of simulations.
"""

import random
import sys
import time
from statistics import fmean

import car_core as car
from car_core.comparison import Side, compare_sides
from car_core.comparison.regression import run_paired_regression_test
from car_core.stats import clustered

SCALE = float(sys.argv[1]) if len(sys.argv) > 1 else 1.0


def sample_outcomes(rng, probabilities, repeats):
    return [[rng.random() < probability for _ in range(repeats)] for probability in probabilities]


def sample_pass_probabilities(rng, tasks):
    """Sample a pass probability per task. Most are near 0 or 1, so repeats are correlated."""
    return [rng.betavariate(0.7, 0.7) for _ in range(tasks)]


def measure_false_positives():
    print("Equal harnesses called different (at most 5%), and cover of the pass rate's interval")
    rng, count = random.Random(0), int(2000 * SCALE)
    for tasks in (5, 20, 200):
        for repeats in (1, 4):
            paired = unpaired = covered = 0
            for number in range(count):
                probabilities = sample_pass_probabilities(rng, tasks)
                a, b = (
                    sample_outcomes(rng, probabilities, repeats),
                    sample_outcomes(rng, probabilities, repeats),
                )
                paired += (
                    clustered.estimate_paired_difference(list(zip(a, b, strict=True))).sign != 0
                )
                low, high = clustered.estimate_proportion(a).interval
                covered += low <= 0.5 <= high
                if number % 4 == 0:
                    others = sample_outcomes(rng, sample_pass_probabilities(rng, tasks), repeats)
                    unpaired += 4 * (clustered.estimate_unpaired_difference(a, others).sign != 0)
            print(
                f"  {tasks:>3} tasks x {repeats}: paired {paired / count:.1%}, "
                f"unpaired {unpaired / count:.1%}, cover {covered / count:.1%}"
            )


def measure_regression_gate():
    print("The gate: equal agents exit with 1 (at most 5%); a drop by a third exits with 1")
    rng, count = random.Random(3), int(2000 * SCALE)
    for tasks, repeats in ((5, 3), (5, 10), (20, 1), (20, 4), (200, 4)):
        cells = []
        for factor in (1, 2 / 3):
            verdict_count = gate_count = 0
            for _ in range(count):
                probabilities = sample_pass_probabilities(rng, tasks)
                a = sample_outcomes(rng, probabilities, repeats)
                b = sample_outcomes(rng, [p * factor for p in probabilities], repeats)
                pairs = list(zip(a, b, strict=True))
                is_worse = clustered.estimate_paired_difference(pairs).sign < 0
                verdict_count += is_worse
                gate_count += is_worse or run_paired_regression_test(pairs, 0.95).status == "worse"
            cells.append(f"{gate_count / count:.1%} (verdict alone {verdict_count / count:.1%})")
        print(f"  {tasks:>3} tasks x {repeats}: equal {cells[0]}, drop {cells[1]}")


def measure_power():
    """Measure power for a pilot like the airline pair: of 20 tasks, A wins 3 and B wins 6."""
    pilot, rng, count = [-1.0] * 3 + [1.0] * 6 + [0.0] * 11, random.Random(1), int(1000 * SCALE)
    required_tasks = clustered.estimate_required_tasks(fmean(pilot), [pilot])
    samples = (
        [([d < 0], [d > 0]) for d in rng.choices(pilot, k=required_tasks)] for _ in range(count)
    )
    detected_count = sum(
        clustered.estimate_paired_difference(sample).sign > 0 for sample in samples
    )
    print(
        f"At the advised {required_tasks} tasks, the gap is found "
        f"{detected_count / count:.0%} of the time"
    )


def create_planted_agent(causal_sentence, protective_sentences):
    def sample_reply(messages, seed):
        text = " ".join(message["content"] for message in messages)
        probability = 0.6 if causal_sentence in text else 0.05
        probability += 0.3 * sum(
            protective_sentence not in text for protective_sentence in protective_sentences
        )
        return "bad" if random.Random(seed).random() < probability else "good"

    return sample_reply


def build_failed_trace(sentences):
    turns = [("user", " ".join(sentences)), ("assistant", "bad")]
    return car.Trace([{"role": role, "content": text} for role, text in turns], passed=False)


def measure_context_ablation():
    print("Why here? One sentence raises failure from 5% to 60%; two others guard against it")
    count = int(10 * SCALE)
    for parts in (6, 30):
        sentences = [f"Fact number {n} holds." for n in range(parts)]
        ranked_first_count = false_positive_count = calls = 0
        for seed in range(count):
            causal_sentence, *protective_sentences = random.Random(seed).sample(sentences, 3)
            harness = car.Harness(
                create_planted_agent(causal_sentence, protective_sentences), outcome=is_good
            )
            result = car.why_here(build_failed_trace(sentences), harness, 0, seed=seed)
            ranked_first_count += result.ranked[0].part.text == causal_sentence
            calls += result.spend.calls
            null_harness = car.Harness(create_planted_agent("", []), outcome=is_good)
            false_positive_count += bool(
                car.why_here(build_failed_trace(sentences), null_harness, 0, seed=seed).drivers
            )
        print(
            f"  {parts:>2} parts: ranked first in {ranked_first_count} of {count}, "
            f"{calls // count} calls each; "
            f"where no part matters, one is named in {false_positive_count} of {count}"
        )


def is_good(run):
    return run.answer == "good"


def measure_ineffective_fixes():
    run, count = build_failed_trace(["Do the task."]), int(100 * SCALE)
    harness = car.Harness(create_planted_agent("", []), outcome=is_good)
    fixes = [car.Variant(add_to_prompt=f"Advice number {n}.") for n in range(8)]
    results = [car.try_fix([run], harness, *fixes, rollouts=40, seed=n) for n in range(count)]
    selected_count, confirmed_count = (
        sum(r.best.helps for r in results),
        sum(r.final.helps for r in results),
    )
    print(
        f"Best of 8 useless fixes: seems to help in {selected_count} of {count}; "
        f"confirmed in {confirmed_count}"
    )


def measure_speed():
    rng, messages = random.Random(2), build_failed_trace(["Do the task."]).messages
    sides = [
        Side(
            name,
            [
                car.Trace(messages, task_id=str(task), trial=trial, passed=rng.random() < 0.5)
                for task in range(2500)
                for trial in range(4)
            ],
        )
        for name in "AB"
    ]
    start_time = time.process_time()
    compare_sides(sides)
    print(f"Two sides of 10,000 runs: {time.process_time() - start_time:.2f} s of CPU")


if __name__ == "__main__":
    for measure in (
        measure_false_positives,
        measure_regression_gate,
        measure_power,
        measure_context_ablation,
        measure_ineffective_fixes,
        measure_speed,
    ):
        measure()
