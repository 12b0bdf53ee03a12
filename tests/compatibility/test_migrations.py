"""The migration mechanism, tested with injected migrations, and the released migrations."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import car_core as car
from car_core.jobs.evidence_settings import load_evidence_settings
from car_core.paths import APP_DIRECTORY
from car_core.workspace import migrations
from car_core.workspace.harnesses import assign_harness, get_assigned_harness
from car_core.workspace.migrations import Migration, get_current_version
from tests.compatibility.hashes import V1_DIRECTORY

CREATE_LOG = Migration("create log", lambda connection: connection.execute("CREATE TABLE log (x)"))
INSERT_ROW = Migration(
    "insert row", lambda connection: connection.execute("INSERT INTO log VALUES (1)")
)

# Both processes read the old version, then wait for a line on stdin before taking the write lock.
CONCURRENT_SCRIPT = """
import sys
from car_core.workspace import Workspace, database, migrations
from tests.compatibility.test_migrations import CREATE_LOG, INSERT_ROW

migrations.MIGRATIONS += [CREATE_LOG, INSERT_ROW]
connect = database.sqlite3.connect

def wait_before_begin(statement):
    if statement == "BEGIN IMMEDIATE":
        print("ready", flush=True)
        sys.stdin.readline()

def connect_with_trace(*args, **kwargs):
    connection = connect(*args, **kwargs)
    connection.set_trace_callback(wait_before_begin)
    return connection

database.sqlite3.connect = connect_with_trace
Workspace(sys.argv[1]).close()
"""


@pytest.fixture
def path(tmp_path):
    return shutil.copy(V1_DIRECTORY / "workspace.sqlite", tmp_path / "workspace.sqlite")


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(migrations, "MIGRATIONS", list(migrations.MIGRATIONS))
    return migrations.MIGRATIONS


def query_value(path, statement):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchone()[0]


@pytest.mark.parametrize("is_new", [False, True])
def test_each_migration_runs_once_and_in_order(path, registry, is_new):
    if is_new:
        path.unlink()
    registry += [CREATE_LOG, INSERT_ROW]
    car.Workspace(path).close()
    registry.append(INSERT_ROW)
    for _ in range(2):
        car.Workspace(path).close()
    assert query_value(path, "SELECT count(*) FROM log") == 2
    assert query_value(path, "PRAGMA user_version") == 1 + len(registry)


@pytest.mark.parametrize(
    "apply",
    [
        lambda connection: connection.execute("SELECT * FROM missing_table"),
        lambda connection: 1 / 0,
        lambda connection: connection.commit(),
        lambda connection: connection.executescript("DELETE FROM runs"),
    ],
    ids=["sql error", "python error", "commit", "executescript"],
)
def test_a_failed_migration_is_named_and_leaves_the_file_unchanged(path, registry, apply):
    original = path.read_bytes()
    registry += [CREATE_LOG, INSERT_ROW, Migration("split files", apply)]
    with pytest.raises(car.WorkspaceError, match="migration 'split files' failed"):
        car.Workspace(path)
    assert {file.name: file.read_bytes() for file in path.parent.iterdir()} == {path.name: original}


def test_a_migrated_workspace_is_refused_by_an_older_program(path, registry):
    registry.append(CREATE_LOG)
    car.Workspace(path).close()
    registry.pop()
    with pytest.raises(car.WorkspaceError, match=f"format version {get_current_version() + 1}"):
        car.Workspace(path)


def test_two_processes_that_open_at_once_migrate_once(path):
    command = [sys.executable, "-c", CONCURRENT_SCRIPT, path]
    options = {
        "cwd": APP_DIRECTORY,
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "text": True,
    }
    with (
        subprocess.Popen(command, **options) as first,
        subprocess.Popen(command, **options) as second,
    ):
        lines = [process.stdout.readline() for process in (first, second)]
        for process in (first, second):
            process.stdin.close()
    assert lines == ["ready\n", "ready\n"]
    assert (first.returncode, second.returncode) == (0, 0)
    assert query_value(path, "SELECT count(*) FROM log") == 1


def test_version_1_namesakes_each_keep_the_settings_that_they_shared(path):
    with closing(sqlite3.connect(path)) as connection, connection:
        first_id, second_id = (
            row[0] for row in connection.execute("SELECT id FROM runs ORDER BY rowid")
        )
        connection.execute("INSERT INTO files VALUES (9, 'trace.jsonl')")
        connection.execute("UPDATE members SET file = 9 WHERE id = ?", (second_id,))
        connection.execute("INSERT INTO settings VALUES ('harness/file/trace.jsonl', 'file.toml')")
    with closing(car.Workspace(path)) as workspace:
        first, second = map(workspace.load_trace, (first_id, second_id))
        assert [run.source for run in workspace.list_runs()] == ["trace.jsonl", "trace.jsonl (2)"]
        assert get_assigned_harness(workspace, first) == "harness.toml"
        assert load_evidence_settings(workspace, second).rules[0].read == "get_order"
        assign_harness(workspace, first, "other.toml", whole_file=True)
        assert get_assigned_harness(workspace, second) == "file.toml"
