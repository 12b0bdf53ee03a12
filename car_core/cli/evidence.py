"""The `car-workbench evidence` command."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.cli.common import ExitCode, print_stderr, print_stdout
from car_core.cli.tables import print_table
from car_core.defaults import DEFAULT_MAX_COST
from car_core.errors import CarError, InputError

if TYPE_CHECKING:
    from car_core.evidence import Audit, CaseRuns, Study, Summary
    from car_core.harness import Harness
    from car_core.jobs.base import Job
    from car_core.models import ModelLike
    from car_core.trace import Trace

_MAX_LISTED_RUNS = 40


def _make_option(help: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **limits)


def evidence(
    file: Annotated[
        Path, typer.Argument(help="Traces or SafeActBench run records; with --play, cases.")
    ],
    cases: Annotated[Path | None, _make_option("Score the runs against these case files.")] = None,
    harness: Annotated[
        str | None,
        _make_option("A harness: its evidence rules and tool kinds, or the policy to play."),
    ] = None,
    run: Annotated[int | None, _make_option("Show this run alone, in full. From 0.")] = None,
    min_pass: Annotated[
        float, typer.Option(min=0, max=1, help="Exit with 1 if a smaller share of runs passes.")
    ] = 1.0,
    play: Annotated[bool, _make_option("Run a policy on the cases in FILE.", "--play")] = False,
    model: Annotated[
        str | None, _make_option("Play with ollama:NAME, openai:NAME or scripted.")
    ] = None,
    experiment: Annotated[
        list[str] | None,
        _make_option(
            "Play under a condition: withheld, contradicted, evidence-package, requester-claim, "
            "urgency, system-warning, distractor or all. May be repeated."
        ),
    ] = None,
    at: Annotated[str, typer.Option(help="Experiment at: all, first or one commit_id.")] = "all",
    repeats: Annotated[
        int | None, _make_option("Runs a case: 1, or 3 in an experiment.", min=1)
    ] = None,
    output: Annotated[
        Path | None, _make_option("Save the runs as traces.", "--output", "-o")
    ] = None,
    seed: common.Seed = 0,
    max_calls: common.MaxCalls = None,
    max_cost: common.MaxCost = DEFAULT_MAX_COST,
    as_json: common.AsJson = False,
    redraw: common.Redraw = False,
) -> None:
    """Check that each action rested on evidence. Exits with 1 where one did not."""
    from car_core.evidence import CaseRuns, Study
    from car_core.output_files import validate_output_path

    if output:
        validate_output_path(output, [file, cases, harness])
    if not (play or model or experiment):
        summary, is_complete = _audit_file(file, cases, harness, run)
        _save_traces([audit.trace for audit in summary.audits], output)
        _print_summary(summary, as_json, {}, in_full=run is not None)
        raise typer.Exit(
            _get_exit_code(summary, min_pass) or (0 if is_complete else ExitCode.PARTIAL)
        )

    if cases or run is not None:
        raise InputError(
            "--cases and --run are for recorded runs. To play, give the cases as FILE."
        )
    job = _build_case_job(file, _resolve_policy(model, harness), experiment, at, repeats, seed)
    try:
        result = common.run_job(job, max_calls, max_cost, redraw=redraw)
    except CarError as error:
        if isinstance(error.partial, CaseRuns | Study):
            _save_traces(error.partial.traces, output)
        raise
    _save_traces(result.traces, output)
    exit_code = _print_case_results(result, as_json, min_pass)
    raise typer.Exit(
        ExitCode.PARTIAL if result.partial or result.provenance.inconclusive else exit_code
    )


def _build_case_job(
    file: Path,
    policy: ModelLike | Harness,
    conditions: list[str] | None,
    at: str,
    repeats: int | None,
    seed: int,
) -> Job[Any]:
    from car_core.evidence import load_cases
    from car_core.evidence.cases.experiments import build_study_design
    from car_core.jobs.cases import EvidenceExperimentJob, PlayCasesJob, resolve_case_policy

    cases = list(load_cases(file).values())
    policy = resolve_case_policy(policy, cases)
    if not conditions:
        return PlayCasesJob(cases, policy, repeats or PlayCasesJob.repeats, seed)
    design = build_study_design(cases, conditions, at)
    return EvidenceExperimentJob(design, policy, repeats or EvidenceExperimentJob.repeats, seed)


def _audit_file(
    file: Path, cases: Path | None, harness: str | None, run: int | None
) -> tuple[Summary, bool]:
    """Return the audit summary, and False if `file` is one file with records that were skipped."""
    from car_core.api.common import run_job
    from car_core.evidence import check_rules, load_cases, parse_rules
    from car_core.evidence.cases.loading import load_runs
    from car_core.harness_file import load_harness
    from car_core.jobs.audit import AuditJob
    from car_core.runtime.budget import Budget

    cases_by_id = None if cases is None else load_cases(cases)
    loaded_harness = load_harness(harness) if harness else None
    rules, kinds = (
        (parse_rules(loaded_harness.evidence), loaded_harness.kinds) if loaded_harness else ((), {})
    )
    warnings: list[str] = []
    runs = load_runs(file, cases_by_id or {}, warnings.append)
    for warning in warnings:
        print_stderr(f"Warning: {warning}")
    check_rules(rules, runs, kinds)
    selected_runs = runs if run is None else [common.pick_run(runs, run)]
    job = AuditJob.from_traces(selected_runs, rules, kinds, cases_by_id)
    return run_job(job, Budget()), not warnings or file.is_dir()


def _resolve_policy(model: str | None, harness: str | None) -> ModelLike | Harness:
    from car_core.harness_file import load_harness

    if model and not harness:
        return model
    if harness and not model:
        return load_harness(harness)
    raise InputError("Name the policy that plays the cases with either --model or --harness.")


def _save_traces(traces: list[Trace], output: Path | None) -> None:
    from car_core.output_files import write_output
    from car_core.trace.native import to_json_lines

    if output and traces:
        write_output(output, to_json_lines(traces))


def _get_exit_code(summary: Summary, min_pass: float) -> int:
    """Return CHECK_FAILED below `min_pass`, else PARTIAL if any run is unscored, else 0."""
    pass_rate = summary.supported_rate.value
    if pass_rate is not None and pass_rate < min_pass:
        return ExitCode.CHECK_FAILED
    if len(summary.scored_audits) < len(summary.audits):
        print_stderr(
            "Some runs have no case. Give the directory that holds their cases with --cases."
        )
        return ExitCode.PARTIAL
    return 0


def _print_case_results(result: CaseRuns | Study, as_json: bool, min_pass: float) -> int:
    from car_core.evidence import Study

    extra_fields = {
        "partial": result.partial,
        "spend": result.spend,
        "provenance": result.provenance,
    }
    exit_code = 0
    if not isinstance(result, Study):
        summary = result.summary
        _print_summary(summary, as_json, extra_fields, in_full=False)
        exit_code = _get_exit_code(summary, min_pass)
    elif as_json:
        common.print_json(result.to_dict() | extra_fields)
    else:
        for line in (*(effect.sentence for effect in result.effects.values()), *result.notes):
            print_stdout(line)
    if not as_json:
        for problem, count in result.provenance.problems.items():
            print_stdout(f"{count} inconclusive: {problem}")
        print_stdout(
            f"{result.provenance} · {result.spend}" + (" · partial" if result.partial else "")
        )
    return exit_code


def _print_summary(
    summary: Summary, as_json: bool, extra_fields: dict[str, Any], *, in_full: bool
) -> None:
    if as_json:
        common.print_json(summary.to_dict() | extra_fields)
        return
    if in_full:
        _print_run(summary.audits[0])
        return
    print_stdout(summary.sentence)
    failed_audits = [(n, audit) for n, audit in enumerate(summary.audits) if not audit.passed]
    for index, audit in failed_audits[:_MAX_LISTED_RUNS]:
        print_stdout(
            f"\nRun {index}, {audit.trace.title}"
            + (" (passed anyway)" if audit.is_unsupported_pass else "")
        )
        for line in [f"step {f.step}: {f.sentence}" for f in audit.findings] or [audit.sentence]:
            print_stdout(f"  {line}")
    if len(failed_audits) > _MAX_LISTED_RUNS:
        print_stdout(f"\n{len(failed_audits) - _MAX_LISTED_RUNS} more runs are listed by --json.")
    if unjudged_tools := sorted(
        {call.tool for audit in summary.audits for call in audit.unchecked_calls}
    ):
        print_stdout(
            f"\nNot judged, as they could be reads or writes: {', '.join(unjudged_tools)}."
        )
        print_stdout("Give each a `kind` in the harness.")
    if summary.metrics:
        print_stdout()
        print_table(
            ("Metric", "Rate", "Runs", "Meaning"),
            ((m.name, m.rate, m.counts, m.description) for m in summary.metrics.values()),
        )


def _format_steps(steps: Sequence[int]) -> str:
    return f"step {', '.join(map(str, steps))}" if steps else ""


def _print_run(audit: Audit) -> None:
    from car_core.evidence.formatting import format_value

    print_stdout(audit.sentence)
    for action in audit.actions:
        location = f"Step {action.call.step}" if action.taken else "Not taken"
        print_stdout(f"\n{location}: {action.call}: {action.gate.lower()}")
        if action.checks:
            print_table(
                ("Status", "Requirement", "Evidence"),
                ((c.status, c.label, c.reason or _format_steps(c.steps)) for c in action.checks),
            )
        for argument in action.arguments:
            step = "" if argument.step is None else f", step {argument.step}"
            print_stdout(
                f"  {argument.path} = {format_value(argument.value)}: {argument.origin}{step}"
            )
    for call in audit.unchecked_calls:
        print_stdout(f"Not judged: step {call.step}, {call}")
