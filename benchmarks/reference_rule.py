"""How often the rule derived from a tau-bench or tau2-bench file agrees with its recorded reward.

The rule accepts the writes of passing trials, so each run is scored without its own record.

Usage: python benchmarks/reference_rule.py FILE...
"""

import sys
from pathlib import Path

import car_core as car
from car_core.harness_file.agreement import measure_agreement
from car_core.harness_file.prefill import propose_harness_file

if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or sys.exit(__doc__)):
        runs = car.load(path)
        if (result := measure_agreement(propose_harness_file(runs[0]), runs)) is None:
            print(f"{path.name}: no reference actions")
            continue
        held_out = result.held_out or result
        false_pass_count = sum(outcome.passed for _, outcome in held_out.disagreements)
        false_fail_count = len(held_out.disagreements) - false_pass_count
        withheld_tasks = {run.task_id for run, _ in result.withheld_runs}
        print(
            f"{path.name}, each of {len(runs)} runs left out in turn: {held_out.rate.hits} of "
            f"{held_out.rate.trials} agree, {held_out.rate}; wrongly passes {false_pass_count}, "
            f"wrongly fails {false_fail_count}, withholds {len(held_out.withheld_runs)}. "
            f"With all runs: {len(result.disagreements)} disagree, and the rule is withheld for "
            f"{len(withheld_tasks)} of {len({run.task_id for run in runs})} tasks."
        )
