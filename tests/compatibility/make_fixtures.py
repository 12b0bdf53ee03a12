"""Write the fixture of the current workspace version: python -m tests.compatibility.make_fixtures

Never regenerate the fixtures of a released version.
"""

import json
import shutil
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import car_core as car
from car_core.jobs.evidence_settings import EvidenceSettings, save_evidence_settings
from car_core.workspace.harnesses import assign_harness
from car_core.workspace.migrations import get_current_version
from tests.report.analyses import run_all_analyses
from tests.support.refund_agent import MESSAGES, TRACE, make_harness, make_tool_message

FIXTURES_DIRECTORY = Path(__file__).parent.parent / "fixtures"
LONG_RESULT = "A17 is 90 days old. 遅い返金. " * 50
FAILED_RUN = replace(
    TRACE,
    messages=[*MESSAGES[:3], make_tool_message(LONG_RESULT), *MESSAGES[4:]],
    source="results.json",
)
SECOND_RUN, THIRD_RUN, DELETED_RUN = (replace(FAILED_RUN, trial=trial) for trial in range(3))
HARNESS = make_harness(version="1")


def replay_second_run(workspace, **options):
    return car.replay(
        SECOND_RUN, HARNESS, car.do_resample(0), rollouts=10, workspace=workspace, **options
    )


def write_fixture(directory):
    directory.mkdir()
    with closing(car.Workspace(directory)) as workspace:
        workspace.add([FAILED_RUN, SECOND_RUN, DELETED_RUN])
        run_all_analyses(workspace, [FAILED_RUN], HARNESS, 1, "Late orders are never refunded.")
        workspace.add([replace(SECOND_RUN, label="shared"), THIRD_RUN])
        assign_harness(workspace, FAILED_RUN, "first.toml", whole_file=True)
        assign_harness(workspace, THIRD_RUN, "third.toml")
        save_evidence_settings(workspace, THIRD_RUN, EvidenceSettings(kinds={"get_order": "read"}))
        workspace.delete([DELETED_RUN.id])
        passed = [rollout.passed for rollout in replay_second_run(workspace).rollouts]
    with closing(sqlite3.connect(directory / "workspace.sqlite", isolation_level=None)) as database:
        # The rollouts of one run are enough to test reuse, and keep the file small.
        database.execute("DELETE FROM work WHERE owner = ?", (FAILED_RUN.id,))
        # These name source files by absolute path, which differs between checkouts.
        database.execute("DELETE FROM settings WHERE key GLOB 'revisions/*'")
        database.execute("VACUUM")
    shutil.rmtree(directory / "locks")
    (directory / "expected.json").write_text(json.dumps({"passed": passed}) + "\n")


if __name__ == "__main__":
    write_fixture(FIXTURES_DIRECTORY / f"workspace_v{get_current_version()}")
