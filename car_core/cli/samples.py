"""The `car-workbench samples` command."""

from pathlib import Path
from typing import Annotated

import typer

from car_core.cli.common import AsJson, print_json, print_stderr, print_stdout


def samples(
    names: Annotated[
        list[str] | None, typer.Argument(help="Only these samples, such as refund.")
    ] = None,
    regenerate: Annotated[
        Path | None,
        typer.Option(
            metavar="FOLDER",
            help="Run the agents again and write their files here. "
            "One that needs a model server runs only when named.",
        ),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List the sample runs, or make them again."""
    from car_core.scenarios.catalogue import list_scenario_files

    files = list_scenario_files(names or ())
    if regenerate is not None:
        from car_core.scenarios.recording import write_samples

        for name in files:
            written_paths = write_samples(name, regenerate, use_server=bool(names))
            for path in written_paths:
                print_stdout(f"Wrote {path}")
            if not written_paths:
                print_stderr(
                    f"Left out {name}, which needs a model server. Name it to record it again."
                )
        if not names:
            from car_core.scenarios.causal_questions import write_questions

            print_stdout(f"Wrote {write_questions(regenerate)}")
        return None

    from car_core.scenarios import samples as all_samples

    rows = []
    for name, paths in files.items():
        for path in paths:
            file_samples = [sample for sample in all_samples() if sample.path == path]
            failed_count = sum(sample.trace.passed is False for sample in file_samples)
            story = file_samples[0].story if file_samples else ""
            counts = {"runs": len(file_samples), "failed_runs": failed_count}
            rows.append({"name": name, "file": str(path), **counts, "story": story})
    if as_json:
        return print_json({"samples": rows})
    for row in rows:
        print_stdout(
            f"{row['file']}: {row['failed_runs']} of {row['runs']} failed\n  {row['story']}"
        )
    return None
