"""Tests of parsing, validating and saving harness files."""

import contextlib

import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import car_core as car
from car_core.harness_file import HarnessFile, build_harness, parse_harness_file, schema, to_toml
from car_core.harness_file.editing import read_with_absolute_paths
from car_core.paths import SAMPLES_DIRECTORY

SAMPLE = (SAMPLES_DIRECTORY / "smollm2.toml").read_bytes()
POLICY = '[policy]\nmodel = "ollama:m"\n'


def load_harness_text(tmp_path, text):
    (path := tmp_path / "h.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return car.load_harness(path)


@pytest.mark.parametrize("content", [b"\xef\xbb\xbf" + SAMPLE, SAMPLE.replace(b"\n", b"\r\n\r\n")])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, content):
    assert (
        load_harness_text(tmp_path, content).fingerprint
        == load_harness_text(tmp_path, SAMPLE).fingerprint
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "policy: Field required"),
        ("[policy]", "needs a `model`"),
        ("[policy\n", "not valid TOML.*line 1"),
        (SAMPLE.decode().encode("utf-16"), "not UTF-8"),
        ("a = " + "[" * 5000, "nested too deeply"),
        ("#" * 2_000_001, "over 2 MB"),
        ("version = 2\n" + POLICY, "Upgrade car-workbench"),
        ('version = "1"\n' + POLICY, "version: Input should be a valid integer"),
        ('[policy]\nmodel = "gpt-4o"', "does not name a provider"),
        (POLICY + "temprature = 1", "policy.temprature: unknown key"),
        (POLICY + "[outcome]\nrules = [{calld = 'x'}]", "unknown key"),
        (POLICY + "[outcome]\nrules = [{called = 'x', not_called = 'y'}]", "exactly one"),
        (POLICY + "[outcome]", "exactly one of `rules`"),
        (POLICY + "[tools.t]\npython = 'gone.py:f'", "There is no file"),
        (POLICY + "[tools.t]\npython = 'math:pi'", "is not a function"),
        (POLICY + "[tools.t]\npython = 'math:sqrt'\nmcp = 's'", "both `python` and `mcp`"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_invalid_file_raises_input_error(tmp_path, text, message):
    with pytest.raises(car.InputError, match=message):
        load_harness_text(tmp_path, text)


def test_a_key_pasted_by_mistake_is_not_repeated(tmp_path):
    with pytest.raises(car.InputError) as error:
        load_harness_text(tmp_path, POLICY + 'api_key_env = "sk-made-up-0123456789"')
    assert "made-up" not in str(error.value)


def test_a_script_that_exits_on_import_does_not_end_the_program(tmp_path):
    (tmp_path / "agent.py").write_text("raise SystemExit('usage: agent')", encoding="utf-8")
    with pytest.raises(car.InputError, match="usage: agent"):
        load_harness_text(tmp_path, "[policy]\npython = 'agent.py:act'")


def test_a_copy_saved_elsewhere_keeps_everything_and_finds_the_same_code(tmp_path):
    (tmp_path / "code.py").write_text("def f(*_): return 'found'", encoding="utf-8")
    (tmp_path / "h.toml").write_text(
        "environment = 'code.py:f'\n[policy]\npython = 'code.py:f'\n"
        "[tools.t]\npython = 'code.py:f'\n[outcome]\npython = 'code.py:f'\n"
        "[mcp.s]\ncommand = ['server']\n[[evidence]]\nbefore = 't'\nread = 'get'\n",
        encoding="utf-8",
    )
    copy = parse_harness_file(to_toml(read_with_absolute_paths(tmp_path / "h.toml")))
    harness = build_harness(copy, tmp_path / "elsewhere")
    assert harness.policy() == harness.outcome() == harness.tools["t"].function() == "found"
    assert (harness.evidence, copy.mcp["s"].cwd) == (
        [{"before": "t", "read": "get"}],
        str(tmp_path),
    )


def build_table_strategy(model, **nested):
    """Generate valid keys with values of any type, so most documents pass the unknown-key check."""
    keys = set(model.model_fields) - {"python", "environment", *nested}
    return st.builds(
        lambda plain, inner: plain | inner,
        st.dictionaries(st.sampled_from(sorted(keys)), VALUES, max_size=2),
        st.fixed_dictionaries({}, optional=nested),
    )


SCALARS = (
    st.sampled_from(["ollama:m", "openai:", "read", "none", "reference", "s", "(", "", "\0"])
    | st.text(max_size=4)
    | st.integers(-2, 2**63 - 1)
    | st.floats()
    | st.booleans()
    | st.dates()
)
NAMES = st.sampled_from(["name", "arguments", "before", "read", "s", "é"])
VALUES = st.recursive(
    SCALARS, lambda v: st.lists(v, max_size=2) | st.dictionaries(NAMES, v, max_size=2), max_leaves=4
)
RULE_KEYS = st.sampled_from(sorted(car.Rule.__dataclass_fields__))
PARTS = {
    "tools": st.dictionaries(NAMES, build_table_strategy(schema.ToolTable), max_size=1),
    "mcp": st.dictionaries(NAMES, build_table_strategy(schema.McpTable), max_size=1),
    "user": build_table_strategy(schema.UserTable),
    "simulator": build_table_strategy(schema.ModelTable),
    "policy": build_table_strategy(schema.ModelTable),
    "evidence": st.lists(st.dictionaries(NAMES, VALUES, max_size=3), max_size=1),
    "outcome": build_table_strategy(
        schema.OutcomeTable,
        rules=st.lists(st.dictionaries(RULE_KEYS, VALUES, min_size=1, max_size=2), max_size=1),
        judge=build_table_strategy(schema.JudgeTable),
    ),
}
CHANGES = build_table_strategy(HarnessFile) | st.one_of(
    st.fixed_dictionaries({name: part}) for name, part in PARTS.items()
)


@settings(max_examples=400)
@given(CHANGES)
def test_any_document_raises_input_error_or_builds_and_round_trips(tmp_path, change):
    text = tomli_w.dumps({"policy": {"model": "ollama:m"}} | change)
    try:
        file = parse_harness_file(text)
        harness = build_harness(file, tmp_path)
    except car.InputError:
        return
    assert (
        build_harness(parse_harness_file(to_toml(file)), tmp_path).fingerprint
        == harness.fingerprint
    )


@given(st.integers(0, len(SAMPLE)), st.integers(0, 30), st.binary(max_size=6))
def test_a_corrupt_file_raises_only_input_error(tmp_path, offset, deleted_count, inserted_bytes):
    with contextlib.suppress(car.InputError):
        assert load_harness_text(
            tmp_path, SAMPLE[:offset] + inserted_bytes + SAMPLE[offset + deleted_count :]
        ).fingerprint
