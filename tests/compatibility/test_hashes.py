"""Stored hashes must equal those that commit 4d156d5 computed."""

import json

import pytest

import car_core as car
from car_core.trace.stored_names import set_stored_name
from tests.compatibility.hashes import HASH_FUNCTIONS, V1_DIRECTORY


@pytest.mark.parametrize("group", HASH_FUNCTIONS)
def test_stored_hashes_are_unchanged(group):
    expected = json.loads((V1_DIRECTORY / "hashes.json").read_bytes())[group]
    actual = HASH_FUNCTIONS[group]()
    assert {name: actual.get(name) for name in expected} == expected, (
        "A changed hash orphans users' stored rollouts and replies. Restore the hashed values, or "
        "add a migration. Do not regenerate hashes.json."
    )


def test_a_stored_name_replaces_the_function_name_in_a_fingerprint():
    def score_before(run):
        return True

    @set_stored_name(score_before.__qualname__)
    def score_after(run):
        return True

    before = car.Harness("ollama:desk", outcome=score_before, version="1")
    after = car.Harness("ollama:desk", outcome=score_after, version="1")
    assert after.fingerprint == before.fingerprint
