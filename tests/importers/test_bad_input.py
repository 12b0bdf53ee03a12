"""Importing truncated, corrupted, oversized and differently encoded files."""

import gzip
import io
import json
import random
import struct
import warnings
import zipfile
import zlib
from compression import zstd

import pytest
from hypothesis import given
from hypothesis import strategies as st

from car_core.errors import InputError
from car_core.importers import limits, load, read_bytes
from tests.importers import logs
from tests.importers.checks import corrupt_data, try_import
from tests.importers.logs import create_zip, encode_json, encode_json_lines, make_message

FILES = logs.make_files_by_format()
RUNS = [logs.make_tau_run(task) for task in range(4)]
LAYOUTS = {
    "lines": encode_json_lines(RUNS),
    "indented": encode_json(RUNS),
    "one line": json.dumps(RUNS).encode(),
    "a run a line": ("[" + ",\n".join(map(json.dumps, RUNS)) + "]").encode(),
    "wrapped": encode_json({"about": "x", "results": RUNS}),
    "one after another": b"\n".join(map(encode_json, RUNS)),
}


def compress_in_two_frames(data):
    return zstd.compress(data[:50]) + zstd.compress(data[50:])


def create_two_frame_zip(data):
    """Return a zip whose member has two Zstandard frames. zipfile cannot write this, so the frames
    are stored uncompressed and both headers are patched.
    """
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("log.json", compress_in_two_frames(data))
    packed = bytearray(buffer.getvalue())
    for method_offset in (8, packed.rindex(b"PK\1\2") + 10):
        struct.pack_into("<H", packed, method_offset, zipfile.ZIP_ZSTANDARD)
        struct.pack_into("<I", packed, method_offset + 6, zlib.crc32(data))
        struct.pack_into("<I", packed, method_offset + 14, len(data))
    return bytes(packed)


ENCODINGS = {
    "BOM": lambda data: b"\xef\xbb\xbf" + data,
    "UTF-16": lambda data: data.decode().encode("utf-16"),
    "CRLF": lambda data: data.replace(b"\n", b"\r\n"),
    "CR": lambda data: data.replace(b"\n", b"\r"),
    "blank lines": lambda data: b"\n \n" + data.replace(b"\n", b"\n\n") + b"\n\n",
    "pasted": lambda data: b"// my log\n```json\n" + data + b"\n```\n",
    "gzip": gzip.compress,
    "Zstandard": compress_in_two_frames,
    "Zstandard in a zip": create_two_frame_zip,
    "zip": lambda data: create_zip({"log.txt": data, "__MACOSX/._log.txt": b"\0\5"}),
    "gzip in a zip": lambda data: create_zip({"log.gz": gzip.compress(data)}),
}


def read_task_ids(data):
    loaded = read_bytes(data, "runs.json")
    return [run.task_id for run in loaded.runs], loaded.skipped


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_encodings_and_archives_yield_the_same_traces(encoding):
    for data in (*FILES.values(), *LAYOUTS.values()):
        loaded, clean = (
            read_bytes(ENCODINGS[encoding](data), "log.txt"),
            read_bytes(data, "log.json"),
        )
        assert [run.id for run in loaded.traces] == [run.id for run in clean.traces]
        assert loaded.skipped == []


def test_nan_and_lone_surrogates_are_accepted():
    cut_emoji = json.dumps(
        {"messages": [make_message("user", "a \ud83d 🙏 \\ud83d")], "x": float("nan")}
    )
    for data in (cut_emoji, cut_emoji + "\n" + cut_emoji):
        assert read_bytes(data.encode(), "log").runs[0].request == "a \ufffd 🙏 \\ud83d"


@pytest.mark.parametrize("layout", LAYOUTS)
@given(st.integers(1, 400))
def test_truncated_file_yields_complete_runs_and_error_location(layout, offset):
    data = LAYOUTS[layout]
    task_ids, (skipped,) = read_task_ids(data[: data.index(b'"task_id": 2') + offset])
    assert task_ids == ["0", "1"]
    assert "cut off" in skipped and "line" in skipped


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("task", [0, 1, 3])
def test_invalid_run_does_not_affect_other_runs(layout, task):
    data = LAYOUTS[layout].replace(b'"task_id": %d,' % task, b'"task_id": %d oops,' % task)
    task_ids, (skipped,) = read_task_ids(data)
    assert task_ids == [str(other) for other in range(4) if other != task]
    line = data[: data.index(b"oops")].count(b"\n") + 1
    assert f"line {line}" in skipped and "not valid JSON" in skipped


def test_file_truncated_inside_a_character_yields_complete_runs():
    for data in (LAYOUTS["indented"], LAYOUTS["lines"]):
        assert read_task_ids(data[: data.rindex("谢".encode()) + 1])[0] == ["0", "1", "2"]


def test_truncated_single_run_has_a_note():
    data = encode_json({"messages": logs.make_chat_messages()})
    (run,) = read_bytes(data[: data.index(b"P1 is in")], "run.json").runs
    assert len(run.calls) == 2 and "cut off" in run.notes[0]


def test_truncated_gzip_file_yields_complete_runs():
    packed = gzip.compress(LAYOUTS["lines"], compresslevel=0)
    task_ids, skipped = read_task_ids(packed[: len(packed) * 6 // 10])
    assert task_ids == ["0", "1"] and "cut off" in skipped[0]


def test_many_bad_lines_are_counted_not_listed():
    _, skipped = read_task_ids(LAYOUTS["lines"] + b"oops\n" * 500)
    assert len(skipped) == 21 and "480 more" in skipped[-1]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "is empty"),
        (b"[]", "holds no runs"),
        (b"Dear all,\nthe run failed. Sorry.", "plain text"),
        (b"id,input,output\n1,a,b\n", "CSV table"),
        (b"<!doctype html><style>p {}</style>", "web page"),
        (b"%PDF-1.7 \xff{", "PDF"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b'{"name": "x", "version": 1}', "fields name, version"),
        (b'[{"trajectory_id": 1, "failures": []}]', "labels"),
        (encode_json(["row", 1, "x", {"messages": logs.make_chat_messages()}]), "JSON data"),
        (b'{"eval": {}, "plan": {}}', "Inspect log with no samples"),
        (b'{"messages": [{"role": "us', "cut off"),
        ('[{"role": "user", "content": "é"}]'.encode("cp1252"), "not UTF-8"),
        (create_zip({"a.json": LAYOUTS["lines"]})[:-30], "zip file that is cut off"),
        (b'{"car_trace": 99, "messages": []}', "Upgrade"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_non_trace_file_error_names_the_file_type(data, message):
    with pytest.raises(InputError, match=message) as error:
        read_bytes(data, "it.json")
    assert "it.json" in str(error.value)


@pytest.mark.parametrize("depth", [201, 5000, 200_000])
def test_deep_nesting_is_refused(depth):
    with pytest.raises(InputError, match="nested more than 200 levels"):
        read_bytes(b"[" * depth + b"]" * depth, "deep.json")


def test_a_huge_integer_does_not_hide_deep_nesting():
    with pytest.raises(InputError, match="nested more than 200 levels"):
        read_bytes(b"[" + b"9" * 40 + b"," + b"[" * 5000 + b"]" * 5001, "deep.json")


def test_nesting_just_within_the_limit_is_read():
    deep = json.loads("[" * 190 + "]" * 190)
    assert try_import(encode_json([make_message("user", "Go"), make_message("tool", deep)]))


def test_sizes_past_the_limits_are_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 2 * 10**6)
    monkeypatch.setattr(limits, "MAX_UNPACKED_BYTES", 3 * 10**6)
    oversized_data, max_size_data = b" " * (2 * 10**6 + 1), b" " * (2 * 10**6)
    (tmp_path / "big.json").write_bytes(oversized_data)
    with pytest.raises(InputError, match="more than the limit of 2 MB"):
        load(tmp_path / "big.json")
    for data in (
        gzip.compress(oversized_data),
        zstd.compress(oversized_data),
        create_zip({"a": oversized_data}),
    ):
        with pytest.raises(InputError, match="unpacks to a file of more than the limit of 2 MB"):
            read_bytes(data, "big")
    for data in (
        create_zip({"a": max_size_data, "b": max_size_data}),
        create_zip(dict.fromkeys("ab", gzip.compress(max_size_data))),
    ):
        with pytest.raises(InputError, match="unpacks to more than the limit of 3 MB"):
            read_bytes(data, "big")
    with pytest.raises(InputError, match="archives more than 3 deep"):
        read_bytes(
            create_zip({"a": create_zip({"b": create_zip({"c": create_zip({"d": "[]"})})})}), "big"
        )


def test_directory_loads_in_natural_order_and_warns_of_skipped_files(tmp_path):
    for task in (10, 2):
        (tmp_path / f"{task}.log").write_bytes(encode_json(logs.make_tau_run(task)))
    for name, data in {"cut.json": b'{"a', "notes.md": b"# Hi", "a.toml": b"x = 1"}.items():
        (tmp_path / name).write_bytes(data)
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        assert [run.source for run in load(tmp_path)] == ["2.log", "10.log"]
    truncation_warning, non_trace_warning = (str(warning.message) for warning in caught_warnings)
    assert (
        "cut.json" in truncation_warning
        and non_trace_warning == "Skipped 2 files with no trace: a.toml, notes.md."
    )


def test_missing_path_and_empty_directory_raise_input_error(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        load(tmp_path / "nowhere.json")
    with pytest.raises(InputError, match="holds no trace"):
        load(tmp_path)


@pytest.mark.parametrize("format", FILES)
def test_corrupted_files_yield_valid_traces_or_input_error(format):
    import_results = [
        try_import(corrupt_data(FILES[format], random.Random(seed))) for seed in range(150)
    ]
    assert sum(import_results) > 50
