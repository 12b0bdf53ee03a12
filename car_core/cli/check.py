"""The `car-workbench check` command."""

from textwrap import indent

import typer

from car_core.cli import common


def check(
    file: common.File,
    run: common.Run = None,
    harness: common.HarnessPath = None,
    as_json: common.AsJson = False,
) -> None:
    """Test whether a harness replays the recorded agent, with no model call. Exits 1 if not."""
    from car_core.jobs.check import CheckJob
    from car_core.jobs.harnesses import as_harness

    trace = common.pick_run(common.read_runs(file), run)
    report = common.run_job(CheckJob(trace, as_harness(harness, trace)), None, None)
    if as_json:
        common.print_json(
            {
                "faithful": report.faithful,
                "sentence": report.sentence,
                "findings": report.findings,
                "compared_results": report.compared_results,
            }
        )
    else:
        common.print_stdout(report.sentence)
        for finding in report.findings:
            common.print_stdout(f"\n{finding.severity}: {indent(str(finding), '  ').lstrip()}")
    if not report.faithful:
        raise typer.Exit(common.ExitCode.CHECK_FAILED)
