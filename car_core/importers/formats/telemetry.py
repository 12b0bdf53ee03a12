"""OpenTelemetry span exports, under the GenAI conventions or OpenInference."""

from collections.abc import Iterator

from car_core.importers.source import Format, Record, Source
from car_core.importers.spans.conventions import parse_span
from car_core.importers.spans.envelopes import flatten_envelope, is_envelope
from car_core.importers.spans.runs import read_runs
from car_core.trace import Trace


def _read_traces(records: list[Record], source: Source) -> Iterator[Trace]:
    spans, format = [], "otel_genai"
    for location, record in records:
        with source.capture_errors(location):
            for raw_span in flatten_envelope(record):
                spans.append(parse_span(raw_span))
                if "openinference" in raw_span.attributes:
                    format = "openinference"
    return read_runs(spans, source, format)


FORMAT = Format(is_envelope, _read_traces, joins_records=True)
