"""Time the belief metrics on 1,100 steps with given beliefs, from the file to the bootstrap.

Usage: python benchmarks/beliefs.py [RUNS]
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from random import Random

STEP_TYPES = [f"type-{number}" for number in range(11)]
CANDIDATES = ["a", "b", "c", "d"]


def build_trajectory(number, rng):
    def sample_belief():
        weights = [rng.random() ** 4 for _ in CANDIDATES]
        return {name: w / sum(weights) for name, w in zip(CANDIDATES, weights, strict=True)}

    def build_step(index, kind):
        state = {"evidence": [f"Finding {rng.random()} " * 10 for _ in range(index)]}
        states = {"state_before": state, "state_after": state, "observation": {"found": index}}
        beliefs = {"belief_before": sample_belief(), "belief_after": sample_belief()}
        return {"step_id": kind, "index": index, "action": {"type": kind}, **states, **beliefs}

    space = {"candidates": [{"id": name} for name in CANDIDATES], "gold_candidate_id": "a"}
    return {
        "trajectory_id": f"run-{number}",
        "task": {"task_id": str(number), "question": "Which?", "candidate_space": space},
        "steps": [build_step(index, kind) for index, kind in enumerate(STEP_TYPES)],
    }


def main(run_count):
    rng = Random(0)
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "trajectories.jsonl")
        lines = (json.dumps(build_trajectory(number, rng)) for number in range(run_count))
        file.write_text("\n".join(lines), encoding="utf-8")
        for label in ("first time, imports included", "again"):
            wall, cpu = time.perf_counter(), time.process_time()
            import car_core as car

            summary = car.summarise_beliefs([car.track_beliefs(run) for run in car.load(file)])
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            print(f"{summary.steps:,} steps, {label}: {wall:.2f} s ({cpu:.2f} s of CPU)")
    print(summary.mean_sentence)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
