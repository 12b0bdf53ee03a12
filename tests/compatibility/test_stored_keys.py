"""Dataclass fields are the keys of stored JSON, so they may be added but not renamed or removed."""

import json
import shutil
import sqlite3
from contextlib import closing

import car_core as car
from car_core.models.base import ModelResponse
from car_core.paths import SAMPLES_DIRECTORY
from car_core.runtime.store import decode_response, encode_response
from car_core.trace import Usage, make_assistant_message
from tests.compatibility.hashes import V1_DIRECTORY
from tests.compatibility.schema import describe_stored_keys, list_result_kinds

EXPECTED_KEYS = json.loads((V1_DIRECTORY / "stored_keys.json").read_bytes())
ADDED_KEYS_PATH = V1_DIRECTORY.parent / "workspace_v4" / "stored_keys.json"
ADDED_KEYS = json.loads(ADDED_KEYS_PATH.read_bytes())


def test_the_keys_of_every_result_kind_are_pinned():
    names = {kind.name for kind in list_result_kinds()}
    assert {"case runs", "decisive", "dry run"} <= names
    unpinned_names = names - EXPECTED_KEYS.keys() - ADDED_KEYS.keys()
    assert not unpinned_names, f"Add their `describe_stored_keys()` paths to {ADDED_KEYS_PATH}."


def test_no_stored_key_or_enum_value_is_renamed_or_removed():
    actual = describe_stored_keys()
    missing = [
        f"{path}: {key}"
        for path, keys in [*EXPECTED_KEYS.items(), *ADDED_KEYS.items()]
        for key in keys
        if key not in actual.get(path, ())
    ]
    assert not missing, (
        f"Existing workspaces and exported tests contain these keys and =values: {missing}. "
        "Restore the names, or add a migration to the workspace package."
    )


def test_attribute_json_has_every_key_of_the_stored_results(cli):
    output = cli("attribute", SAMPLES_DIRECTORY / "refund.jsonl", "--json").json
    assert output["commitment"].keys() >= {*EXPECTED_KEYS["commitment"], "sentence"}
    assert output["shapley"].keys() >= {*EXPECTED_KEYS["blame"], "sentence"}


def test_a_reply_with_unknown_keys_is_decoded():
    reply = ModelResponse(make_assistant_message("Done."), Usage(3, 2))
    stored = json.loads(encode_response(reply))
    stored["unknown"] = stored["usage"]["unknown"] = 1
    assert decode_response(json.dumps(stored).encode()) == reply


def test_rollouts_and_summaries_with_unknown_keys_are_decoded(tmp_path):
    directory = shutil.copytree(V1_DIRECTORY, tmp_path / "v1")
    expected = json.loads((directory / "expected.json").read_bytes())
    with closing(sqlite3.connect(directory / "workspace.sqlite")) as connection, connection:
        for table, column, path in [
            ("runs", "summary", "$.unknown"),
            ("work", "value", "$[1].unknown"),
            ("work", "value", "$[1].usage.unknown"),
            ("work", "value", "$[1].outcome.unknown"),
        ]:
            updated = f"CAST(json_set(CAST({column} AS TEXT), ?, 1) AS BLOB)"
            connection.execute(f"UPDATE {table} SET {column} = {updated}", (path,))
    with closing(car.Workspace(directory)) as workspace:
        assert [run.id for run in workspace.list_runs()] == expected["ids"]
    run, harness = car.load(directory / "trace.jsonl")[1], directory / "harness.toml"
    result = car.replay(
        run, harness, car.do_resample(1), rollouts=10, max_calls=0, workspace=directory
    )
    assert [rollout.passed for rollout in result.rollouts] == expected["passed"]
