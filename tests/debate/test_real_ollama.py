"""Debates against a real Ollama server. SmolLM2-135M is weak, so only the protocol is checked."""

import json

from car_core.paths import SAMPLES_DIRECTORY

MODELS = "--model", "ollama:smol", "--model", "ollama:smol-tools"
SETTINGS = "--max-tokens", 16, "--context-window", 4096, "--temperature", 0.6, "--json"


def assert_followed_the_protocol(debate, answers):
    turns = debate["turns"]
    assert 2 <= len(turns) <= 4 and debate["ending"] in ("agreed", "no_consensus")
    assert {turn["model"] for turn in turns} == {"ollama:smol", "ollama:smol-tools"}
    assert all(turn["text"] for turn in turns)
    assert all(t["answer"] in answers or (t["retried"] and t["fault"]) for t in turns)


def test_a_question_through_ollama(ollama, cli, monkeypatch, tmp_path):
    monkeypatch.setenv("OLLAMA_HOST", ollama)
    file = tmp_path / "one.json"
    entry = {"question": "Rain wets the street. Does rain make a wet street likelier?"}
    file.write_text(json.dumps([entry | {"answer": "yes"}]), encoding="utf-8")
    result = cli("debate", file, *MODELS, *SETTINGS)

    assert result.code == 0 and result.json["spend"]["output_tokens"] > 0
    assert result.json["final_accuracy"] == (result.json["debates"][0]["answer"] == "yes")
    assert_followed_the_protocol(result.json["debates"][0], ("yes", "no"))
    assert cli("debate", file, *MODELS, *SETTINGS).json["calls"] == 0


def test_a_trace_through_ollama(ollama, cli, monkeypatch):
    monkeypatch.setenv("OLLAMA_HOST", ollama)
    result = cli("debate", SAMPLES_DIRECTORY / "refund.jsonl", *MODELS, *SETTINGS)

    assert (result.code, result.json["verdict"], result.json["scripted"]) == (0, "opinion", False)
    assert_followed_the_protocol(result.json, range(7))
