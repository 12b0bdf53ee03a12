"""No command or function overwrites a trace or an input."""

import gzip

import pytest

import car_core as car
from car_core.atomic_write import write_atomically
from car_core.output_files import write_output
from car_core.trace.native import to_json_lines
from tests.support.refund_agent import TRACE

CONTENT = to_json_lines([TRACE])


@pytest.mark.parametrize("command", ["report", "evidence"])
@pytest.mark.parametrize("name", ["logs/a.json", "other.json", "symlink.json", "hardlink.json"])
def test_command_refuses_to_overwrite_a_trace(cli, tmp_path, command, name):
    (tmp_path / "logs").mkdir()
    for path in ("logs/a.json", "other.json"):
        car.save(TRACE, tmp_path / path)
    (tmp_path / "symlink.json").symlink_to(tmp_path / "logs/a.json")
    (tmp_path / "hardlink.json").hardlink_to(tmp_path / "logs/a.json")
    assert "overwrite" in str(cli(command, tmp_path / "logs", "-o", tmp_path / name))
    assert (tmp_path / name).read_bytes() == CONTENT


@pytest.mark.parametrize(
    "content",
    [CONTENT, CONTENT[:40], gzip.compress(CONTENT), b'{"car_trace": 99, "messages": []}'],
    ids=["native", "truncated", "compressed", "newer"],
)
def test_write_report_refuses_to_overwrite_a_trace(tmp_path, content):
    (path := tmp_path / "a.json").write_bytes(content)
    with pytest.raises(car.InputError, match="overwrite the trace"):
        car.write_report(TRACE, path)
    assert path.read_bytes() == content


def test_link_to_an_input_is_refused(tmp_path):
    (harness := tmp_path / "agent.toml").write_bytes(b"max_steps = 3")
    (link := tmp_path / "link").hardlink_to(harness)
    with pytest.raises(car.InputError, match="overwrite the input"):
        write_output(link, b"", [harness])


@pytest.mark.parametrize("extension", ["html", "md", "json", "csv"])
def test_report_replaces_an_earlier_report(tmp_path, extension):
    path = car.write_report(TRACE, tmp_path / f"report.{extension}")
    car.write_report(car.Trace(TRACE.messages, name="Second"), path)
    assert b"Second" in path.read_bytes()


def test_failed_write_keeps_the_previous_content(tmp_path):
    def iterate_chunks():
        yield b"new"
        raise OSError(28, "No space left on device")

    (directory := tmp_path / "output").mkdir()
    (path := directory / "runs.jsonl").write_bytes(CONTENT)
    with pytest.raises(car.InputError, match="No space left"):
        write_atomically(path, iterate_chunks())
    assert [file.read_bytes() for file in directory.iterdir()] == [CONTENT]


def test_save_keeps_symlink_and_permissions(tmp_path):
    (path := tmp_path / "runs.jsonl").touch(0o600)
    (link := tmp_path / "link").symlink_to(path)
    car.save(TRACE, link)
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (CONTENT, 0o600)
