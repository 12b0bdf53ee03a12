import time
from datetime import date, datetime

import pytest

from car_core.rollout.fidelity.noise import matches_apart_from_noise
from car_core.rollout.fidelity.report import format_diff

NOW = datetime.now()


@pytest.mark.parametrize(
    ("recorded", "live_results"),
    [
        ("ok at 2020-01-02T03:04:05Z", [f"ok at {NOW:%Y-%m-%dT%H:%M:%S}Z"] * 2),
        ("today is 2020-01-02", [f"today is {date.today()}"] * 2),
        ("Thu Jan  2 03:04:05 2020", [NOW.ctime()] * 2),
        ("-rw- 12 Mar  3 10:00 a.py", [f"-rw- 12 {NOW:%b %d %H:%M} a.py"] * 2),
        ("at 1577934245", [f"at {int(time.time())}"] * 2),
        ("3 passed in 0.52s", ["3 passed in 0.11s"] * 2),
        ("refund 9f3a-77 sent", ["refund 12bc-01 sent", "refund 4e55-d0 sent"]),
        ("wrote /tmp/a/b", ["wrote /tmp/x1/b", "wrote /tmp/x/2/b"]),
        ("{'b': None, 'a': 1}", ['{"a":1,"b":null}']),
    ],
)
def test_noise_is_ignored(recorded, live_results):
    assert matches_apart_from_noise(recorded, live_results)


@pytest.mark.parametrize(
    ("recorded", "live_results"),
    [
        ("limit = 30", ["limit = 3"] * 2),
        ("limit = 30", [""] * 2),
        ("", ["limit = 30"] * 2),
        ("a b", ["a b c"] * 2),
        ("ordered 2020-01-02", ["ordered 2021-05-06"] * 2),
        ("id 7: FRAUD", ["id 1: clear", "id 2: clear"]),
        ("FRAUD at 2020-01-02 03:04", [f"clear at {NOW:%Y-%m-%d %H:%M}"] * 2),
        ("id 7 " + "flagged as fraud " * 9, ["id 1", "id 2"]),
    ],
)
def test_a_stable_difference_is_found(recorded, live_results):
    assert not matches_apart_from_noise(recorded, live_results)


def test_diff_shows_a_difference_deep_in_a_long_result():
    prefix = "line\n" * 500 + "x" * 5000
    diff = format_diff(f"{prefix}old", f"{prefix}new")
    assert "old" in diff and "new" in diff and len(diff) < 400
