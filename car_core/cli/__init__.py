"""The command-line entry point. Commands import the engine lazily, so that `--help` is fast."""

import io
import sys
from importlib import import_module

import typer

from car_core.errors import CarError, InputError

COMMANDS = (
    "dashboard",
    "show",
    "check",
    "replay",
    "attribute",
    "beliefs",
    "evidence",
    "compare",
    "debate",
    "score-debate",
    "report",
    "samples",
)

HELP = """Find the step that made an LLM agent fail, by experiment.

With no command, `car-workbench [FILE...] [--port N]` opens the dashboard.

Exit codes: 0 done; 1 a check failed; 2 bad input; 3 a provider or workspace fault;
4 a partial result (stopped, over budget or inconclusive).
"""


def build_app() -> typer.Typer:
    app = typer.Typer(
        help=HELP, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )
    for command in COMMANDS:
        name = command.replace("-", "_")
        app.command(command)(getattr(import_module(f"car_core.cli.{name}"), name))
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments == ["--version"]:
        from importlib.metadata import version

        print(version("car-workbench"))
        sys.exit(0)
    if not arguments or arguments[0] not in (*COMMANDS, "--help"):
        arguments = ["dashboard", *arguments]
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    try:
        build_app()(arguments, prog_name="car-workbench")
    except (CarError, OSError) as error:
        from car_core.cli.common import ExitCode, print_stderr

        advice = ". Check the path and the free disk space." if isinstance(error, OSError) else ""
        print_stderr(f"Error: {error}{advice}")
        sys.exit(
            ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.INFRASTRUCTURE_ERROR
        )
