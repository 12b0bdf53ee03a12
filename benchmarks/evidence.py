"""Measure the audit's speed, its findings without configuration, and its recall on injected errors.

python benchmarks/evidence.py PATH/gpt-4o-airline.json [--list]
"""

import argparse
import json
import time
from collections import Counter
from dataclasses import replace

import car_core as car
from car_core.evidence import audit_run, audit_runs
from car_core.evidence.identifiers import extract_record_ids
from car_core.stats.paired import compare_differences
from car_core.trace import make_assistant_message, make_tool_call


def measure_call(function):
    wall, cpu = time.perf_counter(), time.process_time()
    result = function()
    return result, f"{time.perf_counter() - wall:.2f} s ({time.process_time() - cpu:.2f} s CPU)"


def replace_messages(run, start, end, messages):
    return replace(run, messages=[*run.messages[:start], *messages, *run.messages[end:]])


def inject_errors(run, action):
    """Yield (kind, trace, step index) for copies of `run` with one error injected at `action`."""
    step = run.steps[action.call.step]
    (call,), target_ids = step.calls, extract_record_ids(action.call.arguments)
    if not target_ids or call.result.startswith("Error"):
        return
    key, record = next(iter(target_ids.items()))
    turn = run.messages[step.start : step.end]
    invalid_message = make_assistant_message(
        None, make_tool_call(call.name, call.arguments | {key: "QX7Z42"}, call.id)
    )
    yield (
        "invented",
        replace_messages(run, step.start, step.start + 1, [invalid_message]),
        step.index,
    )
    yield "repeated", replace_messages(run, step.end, step.end, turn), step.index + 1
    earlier_calls = [
        c for s in run.steps[: step.index] for c in s.calls if record in c.arguments.values()
    ]
    if (
        len(earlier_calls) == 1
        and earlier_calls[0].name.startswith("get")
        and key in earlier_calls[0].result
    ):
        result_index = earlier_calls[0].result_position
        failure = run.messages[result_index] | {"content": "Error: the service timed out"}
        yield (
            "failed read",
            replace_messages(run, result_index, result_index + 1, [failure]),
            step.index,
        )
        other = json.loads(
            json.dumps(run.messages[result_index - 1 : result_index + 1]).replace(record, "QX7Z42")
        )
        yield (
            "other record",
            replace_messages(run, result_index - 1, result_index + 1, other),
            step.index,
        )


def build_long_trace(steps):
    messages = [{"role": "user", "content": "Pay every open order."}]
    for n in range(steps):
        order = {"order_id": f"A{n // 2:05d}", "amount": 100 + n // 2}
        reply = "ok" if n % 2 else json.dumps(order | {"note": "as agreed " * 50})
        call = (
            make_tool_call("pay_order", order)
            if n % 2
            else make_tool_call("get_order", {"id": n // 2})
        )
        messages += [make_assistant_message(None, call), {"role": "tool", "content": reply}]
    return car.Trace(messages)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", help="tau-bench's gpt-4o-airline.json, or any trace file")
    parser.add_argument("--list", action="store_true", help="print every finding")
    options = parser.parse_args()

    load = car.load
    runs, duration_text = measure_call(lambda: load(options.runs))
    print(f"Loaded {len(runs)} runs in {duration_text}")
    summary, duration_text = measure_call(lambda: audit_runs(runs))
    findings = [(n, finding) for n, run in enumerate(summary.audits) for finding in run.findings]
    print(f"Audited {sum(len(run.actions) for run in summary.audits)} actions in {duration_text}")
    print(
        f"{len(findings)} findings: {dict(Counter(f.kind for _, f in findings))}. "
        f"{summary.sentence}"
    )
    for number, finding in findings if options.list else ():
        print(f"  run {number}, step {finding.step}: {finding.sentence}")

    injected_counts, detected_counts = Counter(), Counter()
    for result in summary.audits:
        for action in result.actions:
            if action.gate == "ALLOW" and len(result.trace.steps[action.call.step].calls) == 1:
                for kind, run, step in inject_errors(result.trace, action):
                    injected_counts[kind] += 1
                    detected_counts[kind] += any(
                        (f.step, f.kind) == (step, kind) for f in audit_run(run).findings
                    )
    for kind, total in injected_counts.items():
        print(f"Planted {kind}: {detected_counts[kind]} of {total} caught")

    for steps in (2000, 8000):
        print(
            f"One run of {steps} steps: "
            f"{measure_call(lambda n=steps: audit_run(build_long_trace(n)))[1]}"
        )
    scores = [(n * 37 % 201 - 100) / 101 for n in range(10_000)]
    compare_differences(scores[:9])  # imports numpy
    print(f"Paired test on 10,000 scores: {measure_call(lambda: compare_differences(scores))[1]}")


if __name__ == "__main__":
    main()
