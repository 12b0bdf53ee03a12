"""Files of many small JSON values are refused before they exhaust memory."""

import gzip
import json
import random

import pytest

import car_core as car
from car_core.importers import loading
from car_core.importers.limits import MAX_RECORDS
from car_core.trace import nesting


@pytest.mark.parametrize("unit", [b"{},", b"[],", b"0,", b"{}\n"])
def test_too_many_values_are_refused(unit):
    data = b"[" + unit * (nesting.MAX_JSON_VALUES + 1)
    with pytest.raises(car.InputError, match="20,000,000 JSON values"):
        loading.read_bytes(gzip.compress(data, 1), "log.json.gz")


@pytest.mark.parametrize(
    ("prefix", "unit", "suffix"), [(b"[", b"{},", b"{}]"), (b'{"a":1}\n', b"x\n", b"")]
)
def test_too_many_records_are_refused(prefix, unit, suffix):
    with pytest.raises(car.InputError, match="limit of 1,000,000"):
        loading.read_bytes(prefix + unit * MAX_RECORDS + suffix, "log.json")


def test_delimiters_inside_strings_are_not_counted(monkeypatch):
    generator = random.Random(0)
    monkeypatch.setattr(nesting, "MAX_JSON_VALUES", 10)
    for chunk_bytes in range(1, 60):
        monkeypatch.setattr(nesting, "_CHUNK_BYTES", chunk_bytes)
        texts = ["".join(generator.choices('\\",{[n', k=12)) for _ in range(11)]
        assert nesting.has_too_many_values(json.dumps(texts).encode())
        assert not nesting.has_too_many_values(json.dumps(texts[:10]).encode())


def test_memory_error_becomes_an_input_error(monkeypatch):
    def raise_memory_error(*arguments):
        raise MemoryError

    monkeypatch.setattr(loading, "read_records", raise_memory_error)
    with pytest.raises(car.InputError, match="available memory"):
        loading.read_bytes(b"{}", "log.json")
