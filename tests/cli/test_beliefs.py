"""Tests of the `beliefs` command."""

import json

import pytest
from pytest import approx

import car_core as car
from tests.beliefs.helpers import (
    COLOURS,
    build_belief_fields,
    build_trace,
    build_trajectory,
    get_sample,
    handle_evaluator_request,
    write_jsonl,
)

VALID_BELIEFS = build_belief_fields((0.2, 0.5, 0.3), (0.7, 0.2, 0.1))


def test_the_published_sample_gives_the_expected_values(cli, shared):
    directory = shared / "data" / "asv"
    result = cli(
        "beliefs",
        directory / "trajectory.jsonl",
        "--beliefs",
        directory / "beliefs.jsonl",
        "--json",
    )
    expected = {
        "entropy_movement": [0.001793, 0.425606, 0.227807],
        "surprise": [0.001196, 0.374681, 0.033657],
        "gold_margin_gain": [0.087930, 1.841031, 0.726764],
    }
    assert result.code == 0
    for name, values in expected.items():
        assert [step[name] for step in result.json["steps"]] == approx(values, abs=1e-6)


def test_a_file_with_beliefs_needs_no_model_and_writes_nothing(cli, tmp_path, home):
    reversal = build_belief_fields((0, -20, -20), (-20, 0, -20), "raw_scores") | {
        "action": {"type": "extract"}
    }
    file = write_jsonl(
        tmp_path / "t.jsonl",
        build_trajectory(VALID_BELIEFS),
        build_trajectory(VALID_BELIEFS, reversal, name="u"),
    )
    output = cli("beliefs", file, "--json").json
    assert [step["run"] for step in output["steps"]] == ["t", "u", "u"]
    assert [step["flags"] for step in output["steps"]][1:] == [["from_beliefs"], []]
    assert output["summary"]["types"][0]["name"] == "extract" and output["summary"]["interval"]
    assert "“extract” steps do the most damage" in cli("beliefs", file).out
    assert "+2.233592" in cli("beliefs", file, "--run", 0).out
    assert not home.exists()


@pytest.mark.parametrize(
    ("record", "expected_error"),
    [
        (build_trajectory(VALID_BELIEFS, ids=[*COLOURS, *"abcdefgh"]), "too many candidates"),
        (build_trajectory(VALID_BELIEFS, ids=["red", "green", "red"]), "“red” is a duplicate"),
        (build_trajectory(VALID_BELIEFS, gold="pink"), "“pink” is not a candidate"),
        (
            build_trajectory(build_belief_fields((0.5, 0.2, 0.1), (1, 0, 0))),
            "belief_before sums to 0.8",
        ),
        (build_trajectory(build_belief_fields((1, 0, 0), (1.5, -0.5, 0))), "below 0"),
        (build_trajectory(build_belief_fields((1, 0, 0), ("1", 0, 0))), "no usable number"),
        (
            build_trajectory(build_belief_fields((1, 0, 0), (float("nan"), 0, 0))),
            "no usable number",
        ),
        (build_trajectory({"belief_after": {"pink": 1}}), "names “pink”"),
        (build_trajectory({"belief_after": [1, 0, 0]}), "must map"),
        (
            build_trajectory(build_belief_fields((0, 0), (0, 0), "raw_scores")),
            "leaves a candidate out",
        ),
    ],
)
def test_an_error_names_its_line(cli, tmp_path, record, expected_error):
    result = cli(
        "beliefs",
        write_jsonl(tmp_path / "t.jsonl", build_trajectory(VALID_BELIEFS, name="ok"), record),
    )
    assert result.code == 2 and "t.jsonl, line 2" in result.err and expected_error in result.err


@pytest.mark.parametrize(
    ("change", "expected_error"),
    [
        (build_belief_fields((1, 1, 1), (1, 0, 0)), "line 2: belief_before sums to 3"),
        ({"step_id": "s0"}, "line 2: this step already has beliefs"),
        ({"step_id": "s9"}, "line 2: “t” has no step “s9”"),
    ],
)
def test_a_side_file_error_names_its_line(cli, tmp_path, change, expected_error):
    line = {"trajectory_id": "t", "step_id": "s0", **VALID_BELIEFS}
    side_file = write_jsonl(tmp_path / "b.jsonl", line, line | {"step_id": "s1"} | change)
    result = cli(
        "beliefs",
        write_jsonl(tmp_path / "t.jsonl", build_trajectory({}, {})),
        "--beliefs",
        side_file,
    )
    assert result.code == 2 and f"b.jsonl, {expected_error}" in result.err


def test_a_side_file_saved_on_windows_may_leave_steps_out(cli, tmp_path):
    side_file = tmp_path / "b.jsonl"
    lines = [
        json.dumps({"trajectory_id": "t", "step_id": f"s{n}", **VALID_BELIEFS}) for n in (0, 2)
    ]
    side_file.write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    file = write_jsonl(tmp_path / "t.jsonl", build_trajectory({}, {}, {}))
    result = cli("beliefs", file, "--beliefs", side_file, "--json")
    assert result.code == 4
    assert [step["surprise"] is None for step in result.json["steps"]] == [False, True, False]


def test_a_sample_needs_no_options(cli):
    result = cli("beliefs", get_sample("research").path)
    assert result.code == 0 and "At step 4 the run turned away" in result.out
    assert "replay channel · scripted agent" in result.out


def test_the_shipped_audit_prints_with_no_server(cli):
    output = cli("beliefs", get_sample("belief_flip").path, "--audit", "--json").json["audit"]
    assert {"replay", "direct", "candidate-only"} <= output["runs"][0]["gains"].keys()
    assert len(output["gaps"]) == 13
    assert "against direct" in cli("beliefs", get_sample("belief_flip").path, "--audit").out


def test_any_trace_is_scored_and_its_candidates_stay_frozen(cli, tmp_path, serve, monkeypatch):
    server = serve(handle_evaluator_request)
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    car.save([build_trace("It is red.", "No, green.")], file := tmp_path / "run.jsonl")
    assert "--model" in cli("beliefs", file).err
    assert "--candidate" in cli("beliefs", file, "--model", "openai:m").err
    candidate_arguments = [word for name in COLOURS for word in ("--candidate", name)]
    first = cli(
        "beliefs", file, "--model", "openai:m", *candidate_arguments, "--gold", "red", "--json"
    )
    assert first.code == 0 and first.json["steps"][1]["damage"] and "about 6 calls" in first.err
    audit = cli("beliefs", file, "--model", "openai:m", "--audit")
    assert "The drop at step 1 appears in 9 of 11 channels." in audit.out

    server.respond = lambda body: '{"answers": ["it\'s red", "green"]}'
    proposed = cli("beliefs", file, "--model", "openai:m", "--propose", "--json")
    assert proposed.json == {"candidates": ["it's red", "green", "none of these"]}
    no_logprobs_result = cli("beliefs", file, "--model", "openai:blind")
    assert no_logprobs_result.code == 4 and "replay channel" in no_logprobs_result.out


@pytest.mark.parametrize(
    ("options", "expected_error"),
    [
        (["--channel", "psychic"], "no evaluator channel"),
        (["--channel", "direct"], "needs an evaluator"),
        (["--channel", "replay", "--model", "ollama:x"], "uses no evaluator"),
        (["--beliefs", "missing.jsonl"], "missing.jsonl"),
        (["--candidate", "a", "--candidate", "A"], "Candidate 2"),
        (["--propose"], "--model"),
    ],
)
def test_incompatible_options_are_rejected(cli, options, expected_error):
    result = cli("beliefs", get_sample("belief_flip").path, *options)
    assert result.code == 2 and expected_error in result.err
