"""`car-workbench [FILE...]`: open the dashboard."""

import os
from pathlib import Path
from typing import Annotated

import typer

from car_core.cli import common
from car_core.defaults import FIRST_RUN_ENV_VAR
from car_core.demo import DEMO_ENV_VAR, LOOPBACK_HOSTS, check_address, is_demo
from car_core.errors import InputError
from car_core.paths import APP_DIRECTORY


def dashboard(
    files: Annotated[list[Path] | None, typer.Argument(help="Logs or folders to load.")] = None,
    port: Annotated[int | None, typer.Option(min=1, max=65535, help="Default: 8501.")] = None,
    harness: common.HarnessPath = None,
    run: common.Run = None,
    browser: Annotated[bool, typer.Option(help="Open a browser window.")] = True,
    demo: Annotated[
        bool, typer.Option("--demo", help="Serve the samples alone, privately to each visitor.")
    ] = False,
    host: Annotated[
        str, typer.Option(help="The address to listen on. Only --demo may go beyond loopback.")
    ] = LOOPBACK_HOSTS[0],
) -> None:
    """Open the dashboard. This is what runs when no command is named."""
    demo = demo or is_demo()
    check_address(host, demo)
    if demo and (files or harness):
        raise InputError("The demo serves only the samples. Leave out the files, or --demo.")
    if files:
        _load_files(files, harness, run)
    elif harness:
        raise InputError("--harness needs the runs that it replays. Name their file too.")
    if demo:
        os.environ[DEMO_ENV_VAR] = "1"
    from streamlit import net_util
    from streamlit.web import cli

    options = [f"--server.address={host}"]
    if port is not None:
        options.append(f"--server.port={port}")
    options += [] if browser else ["--server.headless=true"]
    if host not in LOOPBACK_HOSTS[:2]:
        # The app's own guard checks each Host. Without an address to print, Streamlit would ask an
        # outside service for this machine's public address.
        display_address = net_util.get_internal_ip() if host in ("0.0.0.0", "::") else host
        options += ["--server.allowedHosts=*", f"--browser.serverAddress={display_address}"]
    cli.main(["run", str(APP_DIRECTORY / "app.py"), *options], prog_name="car-workbench")


def _load_files(files: list[Path], harness: str | None, run: int | None) -> None:
    from car_core.harness_file import load_harness
    from car_core.workspace import Workspace
    from car_core.workspace.harnesses import assign_harness

    run_lists = [common.read_runs(file) for file in files]
    os.environ[FIRST_RUN_ENV_VAR] = common.pick_run(run_lists[0], run).id
    if harness:
        load_harness(harness)
    workspace = Workspace()
    for runs in run_lists:
        workspace.add(runs)
        for trace in runs if harness else ():
            assign_harness(workspace, trace, str(Path(harness or "").absolute()))
    workspace.close()
