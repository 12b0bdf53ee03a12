"""Long strings are stored once, returned unchanged, and erased with their last reference."""

import json
import random
import sqlite3
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import pytest

import car_core as car
from tests.support.refund_agent import MESSAGES, TRACE, make_harness, make_tool_message


@dataclass(frozen=True)
class Box:
    content: Any


def create_value(generator, depth=0):
    if depth < 3 and generator.random() < 0.6:
        items = [create_value(generator, depth + 1) for _ in range(generator.randrange(4))]
        return generator.choice([items, {f"\0{index}": item for index, item in enumerate(items)}])
    text = generator.choice(["\0", "1", 'é"\\']) * generator.choice([0, 1, 255, 256, 2000])
    return generator.choice([None, 1.5, "\0" + "1", text, text])


def count_blobs(workspace):
    with closing(sqlite3.connect(workspace.directory / "workspace.sqlite")) as db:
        return db.execute("SELECT count(*) FROM blobs").fetchone()[0]


def test_any_value_is_returned_unchanged(home):
    workspace, generator = car.Workspace(home), random.Random(0)
    for _ in range(200):
        value = create_value(generator)
        workspace.put("key", json.dumps(value).encode(), "run")
        workspace.save_result("run", "box", Box(value))
        assert json.loads(workspace.get("key")) == workspace.get_json("key") == value
        assert workspace.load_result("run", "box", Box) == Box(value)


def test_a_large_tool_result_is_stored_and_loaded_once(home):
    text = random.Random(0).randbytes(250_000).hex()
    trace = car.Trace.from_messages([*MESSAGES[:3], make_tool_message(text), *MESSAGES[4:]])
    experiment = car.replay(trace, make_harness(), car.do_resample(0), rollouts=40, workspace=home)
    assert sum(path.stat().st_size for path in home.glob("workspace.*")) < 2 * len(text)

    [stored] = car.Workspace(home).load_results(trace.id, "experiment", car.Experiment)
    assert stored.value == experiment
    assert len({id(rollout.messages[1]["content"]) for rollout in stored.value.rollouts}) == 1


def test_content_is_erased_with_its_last_reference(home):
    workspace, text = car.Workspace(home), "Card 4000-1234. " * 20
    runs = [replace(TRACE, trial=trial, user_brief=text) for trial in range(2)]
    workspace.add(runs)
    workspace.save_result("batch", "box", Box([runs[1].id, text]))
    workspace.delete([runs[0].id])
    assert workspace.load_trace(runs[1].id).user_brief == text
    assert any(b"4000-1234" in path.read_bytes() for path in home.glob("workspace.*"))
    workspace.delete([runs[1].id])
    assert not any(b"4000-1234" in path.read_bytes() for path in home.glob("workspace.*"))


def test_replacing_or_deleting_a_result_releases_its_content(home):
    workspace = car.Workspace(home)
    for letter in "ab":
        workspace.save_result("run", "box", Box(letter * 300))
    assert count_blobs(workspace) == 1
    workspace.delete_result("run", "box")
    assert count_blobs(workspace) == 0


def test_listing_results_decodes_none_of_them(home):
    workspace = car.Workspace(home)
    workspace.save_result("run", "box", Box(1), "key")
    [entry] = workspace.load_results("run", "box", car.Experiment)  # decoding would fail
    assert (entry.key, entry.header) == ("key", {"content": 1})
    with pytest.raises(car.WorkspaceError, match="damaged"):
        _ = entry.value
