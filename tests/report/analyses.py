"""Fill a workspace with a result of every kind."""

import car_core as car

SECTION_KINDS = ["commitment", "blame", "drivers", "experiment", "beliefs", "evidence", "fix"]
SECTION_KINDS += ["comparison", "debate", "claim"]


def run_all_analyses(workspace, runs, harness, step, line, rollouts=10):
    """Run every analysis. `runs[0]` failed at `step`; the fix adds `line` to the system prompt."""
    trace, options = runs[0], {"workspace": workspace}
    fix = car.do_context(step, system=f"{trace.system_prompt} {line}")

    def generate_debate_turn(messages):
        return f"{line}\nReason: {line}\nStep: {step}\nConfidence: 0.8"

    workspace.add(runs)
    car.find_commitment(trace, harness, **options)
    car.shapley(trace, harness, **options)
    car.replay(trace, harness, fix, rollouts=rollouts, control=True, **options)
    car.why_here(trace, harness, step, **options)
    car.try_fix(runs, harness, fix, rollouts=rollouts, **options)
    car.compare_harnesses(runs, [harness, car.Variant(line, add_to_prompt=line)], **options)
    car.track_beliefs(trace, harness, **options)
    car.debate_run(trace, [generate_debate_turn, generate_debate_turn], **options)
    car.check_claim(trace, harness, step, **options)
