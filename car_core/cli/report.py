"""The `car-workbench report` command."""

from pathlib import Path
from typing import Annotated

import typer

from car_core.cli import common


def report(
    file: common.File,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A .html, .md, .json or .csv file. Default: print."),
    ] = None,
    run: common.Run = None,
    harness: Annotated[
        str | None, typer.Option(help="Use its evidence rules, and only results made under it.")
    ] = None,
    against: Annotated[
        list[Path] | None, typer.Option(help="Compare these runs with FILE's. Repeatable.")
    ] = None,
    mask: Annotated[
        bool, typer.Option(help="Mask credentials, e-mail addresses and card numbers.")
    ] = True,
    as_json: common.AsJson = False,
) -> None:
    """Report on a run and all that has been computed about it. No model is called."""
    from car_core import report as reports
    from car_core.api.comparison import compare
    from car_core.jobs.harnesses import as_harness
    from car_core.output_files import validate_output_path
    from car_core.scenarios import restore_stored_results

    if output is not None:
        reports.resolve_format(output.name)
        validate_output_path(output, [file, harness, *(against or ())])
    trace = common.pick_run(common.read_runs(file), run)
    resolved_harness = as_harness(harness, trace) if harness else None
    workspace = common.open_workspace()
    restore_stored_results(workspace, [trace])
    findings = reports.collect_findings(
        trace, workspace, resolved_harness, [compare(file, *against)] if against else []
    )
    if output is not None:
        common.print_stderr(f"Wrote {reports.save_report(findings, output, mask)}.")
    if as_json or output is None:
        common.print_stdout(
            reports.render_report(findings, "json" if as_json else "md", mask).decode().rstrip()
        )
