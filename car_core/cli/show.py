"""The `car-workbench show` command, which prints the contents of a trace file."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli.common import AsJson, File, pick_run, print_json, print_stderr, print_stdout
from car_core.cli.tables import print_table

if TYPE_CHECKING:
    from car_core.importers import ImportResult
    from car_core.trace import Step, Trace

_OUTCOMES = {True: "passed", False: "failed", None: "unknown"}
_MAX_LINE_LENGTH = 100
_MAX_LISTED_NAMES = 12


def show(
    file: File,
    listing: Annotated[bool, typer.Option("--list", help="List the runs, one a line.")] = False,
    run: Annotated[int | None, typer.Option(help="Print the steps of this run, from 0.")] = None,
    full: Annotated[bool, typer.Option("--full", help="With --run, shorten no text.")] = False,
    as_json: AsJson = False,
) -> None:
    """Summarise a trace file or folder, list its runs, or print one run's steps.

    The format is detected from the content: OpenAI Chat and Responses, Anthropic, tau-bench,
    tau2-bench, Who&When, Inspect, OpenTelemetry GenAI, OpenInference, Langfuse, LangSmith,
    LangChain, Claude Code, Codex, ATIF, SWE-agent, mini-swe-agent and this program's own.
    """
    from car_core.importers import read_path

    loaded = read_path(file)
    for warning in loaded.skipped:
        print_stderr(f"Warning: {warning}")
    summary = _build_summary(loaded)
    selected_run = None if run is None else pick_run(loaded.traces, run)
    if as_json:
        summary |= {"list": _build_run_rows(loaded)} if listing else {}
        print_json(summary | ({"run": _serialize_run(selected_run)} if selected_run else {}))
    elif selected_run:
        _print_run(selected_run, full)
    elif listing:
        _print_list(_build_run_rows(loaded))
    else:
        _print_summary(file.name, summary)


def _build_summary(loaded: ImportResult) -> dict[str, Any]:
    runs, traces = loaded.runs, loaded.traces
    outcomes = Counter(trace.passed for trace in runs)
    tools = Counter(call.name for trace in traces for call in trace.calls)
    costs = [t.usage.cost for t in traces if t.usage and t.usage.cost is not None]
    return {
        "format": loaded.format,
        "runs": len(runs),
        "tool_calls": tools.total(),
        "failed_runs": outcomes[False],
        "passed_runs": outcomes[True],
        "runs_without_outcome": outcomes[None],
        "subagent_runs": len(traces) - len(runs),
        "tasks": len({trace.task_id for trace in runs} - {None}),
        "steps": sum(len(trace.steps) for trace in traces),
        "cost": sum(costs) if costs else None,
        "models": dict(Counter(trace.model for trace in traces if trace.model).most_common()),
        "tools": dict(tools.most_common()),
        "notes": dict(Counter(note for trace in traces for note in trace.notes).most_common()),
        "skipped": loaded.skipped,
    }


def _print_summary(name: str, summary: dict[str, Any]) -> None:
    from car_core.importers import FORMAT_NAMES
    from car_core.text import format_count

    run_count, subagent_count = summary["runs"], summary["subagent_runs"]
    tasks = f" of {format_count(summary['tasks'], 'task')}" if summary["tasks"] else ""
    print_stdout(
        f"{name}: {format_count(run_count, 'run')}{tasks} "
        f"({FORMAT_NAMES.get(summary['format'], 'mixed')})"
    )
    outcomes = {
        "failed": summary["failed_runs"],
        "passed": summary["passed_runs"],
        "not recorded": summary["runs_without_outcome"],
    }
    fields = {
        "Outcomes": ", ".join(
            f"{count:,} {outcome}" for outcome, count in outcomes.items() if count
        ),
        "Also": f"{format_count(subagent_count, 'run')} of sub-agents or after compaction"
        if subagent_count
        else "",
        "Steps": f"{summary['steps']:,}, with {format_count(summary['tool_calls'], 'tool call')}",
        "Models": _format_name_list(list(summary["models"])),
        "Tools": _format_name_list(
            [f"{tool} ({calls:,})" for tool, calls in summary["tools"].items()]
        ),
        "Cost": "" if summary["cost"] is None else f"${summary['cost']:,.4f}, as recorded",
    }
    rows = [(label, value) for label, value in fields.items() if value]
    for note, note_count in list(summary["notes"].items())[:_MAX_LISTED_NAMES]:
        count_suffix = (
            ""
            if note_count == run_count + subagent_count
            else f" ({format_count(note_count, 'run')})"
        )
        rows.append(("Note", f"{note}{count_suffix}"))
    print_table([], rows)
    print_stdout("\nAdd --list to see the runs, or --run N to read one.")


def _format_name_list(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def _build_run_rows(loaded: ImportResult) -> list[dict[str, Any]]:
    index_by_id = {trace.id: index for index, trace in enumerate(loaded.traces)}
    return [
        {"run": index, **_get_run_fields(trace), "parent": index_by_id.get(trace.parent or "")}
        for index, trace in enumerate(loaded.traces)
    ]


def _get_run_fields(trace: Trace) -> dict[str, Any]:
    field_names = ("id", "title", "task_id", "trial", "passed", "score", "model", "source", "notes")
    counts = {"steps": len(trace.steps), "tool_calls": len(trace.calls)}
    return {name: getattr(trace, name) for name in field_names} | counts


def _print_list(rows: list[dict[str, Any]]) -> None:
    from car_core.trace import truncate_text

    def build_cells(row: dict[str, Any]) -> list[object]:
        parent_suffix = "" if row["parent"] is None else f" (within run {row['parent']})"
        title = truncate_text(row["title"], 70) + parent_suffix
        return [row["run"], _OUTCOMES[row["passed"]], row["steps"], row["tool_calls"], title]

    print_table(
        ["Run", "Outcome", "Steps", "Calls", "Title"],
        map(build_cells, rows),
        right_aligned={"Run", "Steps", "Calls"},
    )


def _serialize_run(trace: Trace) -> dict[str, Any]:
    def serialize_step(step: Step) -> dict[str, Any]:
        calls = [
            {"name": c.name, "arguments": c.raw_arguments, "result": c.result, "error": c.is_error}
            for c in step.calls
        ]
        text_fields = {"step": step.index, "speaker": step.speaker, "text": step.text}
        return text_fields | {"reasoning": step.reasoning, "calls": calls, "replies": step.replies}

    steps = list(map(serialize_step, trace.steps))
    return _get_run_fields(trace) | {"opening": trace.opening_context, "steps": steps}


def _print_run(trace: Trace, full: bool) -> None:
    from car_core.trace import truncate_text

    def print_line(step: str, label: str, text: str) -> None:
        full_text = text.replace("\r", "").replace("\n", "\n" + " " * 16) if full else None
        print_stdout(
            f"{step:>4}  {truncate_text(label, 24):<9} "
            f"{full_text or truncate_text(text, _MAX_LINE_LENGTH)}"
        )

    outcome = "outcome not recorded" if trace.passed is None else _OUTCOMES[trace.passed]
    print_stdout(" · ".join(filter(None, (trace.title, outcome, trace.model))) + "\n")
    for message in trace.opening_context:
        print_line("", message["role"], message["content"] or "(a tool call)")
    for step in trace.steps:
        lines = [("thinks", step.reasoning)] if step.reasoning else []
        lines += [(step.speaker or "says", step.text)] if step.text or not step.calls else []
        for call in step.calls:
            lines.append(("calls", f"{call.name} {call.raw_arguments}"))
            result = "(not recorded)" if call.result is None else call.result
            lines.append(("  error" if call.is_error else "  result", result))
        lines += [(reply["role"], reply["content"]) for reply in step.replies]
        for index, (label, text) in enumerate(lines):
            print_line("" if index else str(step.index), label, text)
    for index, note in enumerate(trace.notes):
        print_stdout(("" if index else "\n") + f"Note: {note}")
