"""Build error messages that identify a non-trace file's type and explain how to export a trace."""

from car_core.errors import InputError
from car_core.importers.values import as_dict
from car_core.trace import truncate_text

_EXPORT_ADVICE = (
    "Export the run as JSON or JSON lines: a list of chat messages, each with a role and content, "
    "or a log in one of the formats that `car-workbench show --help` lists."
)
_JSON_EXPORT_ADVICE = (
    "Export it as JSON instead, such as with pandas: to_json(path, orient='records')."
)
_SIGNATURES = {
    b"%PDF": ("a PDF document", _EXPORT_ADVICE),
    b"\x89PNG": ("an image", _EXPORT_ADVICE),
    b"\xff\xd8\xff": ("an image", _EXPORT_ADVICE),
    b"PAR1": ("a Parquet table", _JSON_EXPORT_ADVICE),
    b"SQLite format": ("an SQLite database", _EXPORT_ADVICE),
    b"BZh": ("a bzip2 archive", "Unpack it first."),
    b"\xfd7zXZ": ("an xz archive", "Unpack it first."),
    b"7z\xbc\xaf": ("a 7-Zip archive", "Unpack it first."),
    b"<": ("a web page or XML", "Download the raw JSON, not the page that shows it."),
    b"version https://git-lfs": ("a Git LFS pointer", "Fetch the real file with `git lfs pull`."),
}
_KEY_SIGNATURES = {
    ("trajectory_id", "failures"): ("labels for runs", "Load the file of runs that they refer to."),
    ("trajectory_id", "step_id"): (
        "beliefs for the steps of an asv.v1 file",
        "Load the trajectories, then add this file on the Beliefs page or with --beliefs.",
    ),
    ("cells", "nbformat"): ("a Jupyter notebook", _EXPORT_ADVICE),
    ("eval", "plan"): ("an Inspect log with no samples", "Run it again without --no-log-samples."),
    ("htmlPath", "latency"): (
        "a Langfuse list of traces without their observations",
        "Download each trace from its own page, or export the observations.",
    ),
    ("resourceMetrics",): ("OpenTelemetry metrics", "Export the traces instead."),
    ("resourceLogs",): ("OpenTelemetry logs", "Export the traces, with message content on spans."),
}


class NotATraceError(InputError):
    """The file is intact but is not a trace."""


def describe_non_json_file(data: bytes, name: str, *, is_decodable: bool = True) -> str:
    head = data[:4096].lstrip()
    if not head:
        return f"{name} is empty. Check that the export finished, and load it again."
    for signature, (kind, advice) in _SIGNATURES.items():
        if head.startswith(signature):
            return _format_diagnosis(name, kind, advice)
    if data[257:262] == b"ustar":
        return _format_diagnosis(name, "a tar archive", "Unpack it and load the folder.")
    if not is_decodable and head.lstrip(b"\xef\xbb\xbf").startswith((b"{", b"[")):
        return f"{name} is not UTF-8 text. Save it as UTF-8 and load it again."
    if not is_decodable or b"\0" in head:
        return _format_diagnosis(name, "binary data", _EXPORT_ADVICE)
    header, _, rest = head.partition(b"\n")
    if rest and b". " not in header and max(map(header.count, (b",", b";", b"\t"))) >= 2:
        return _format_diagnosis(name, "a CSV table", _JSON_EXPORT_ADVICE)
    return _format_diagnosis(name, "plain text", _EXPORT_ADVICE)


def describe_non_trace_json(value: object, name: str) -> str:
    if value in ([], {}, None):
        return f"{name} holds no runs. Check that the export finished, and load it again."
    fields = as_dict(value[0] if isinstance(value, list) else value)
    for keys, (kind, advice) in _KEY_SIGNATURES.items():
        if all(key in fields for key in keys):
            return _format_diagnosis(name, kind, advice)
    field_clause = f" with the fields {truncate_text(', '.join(fields), 70)}" if fields else ""
    return _format_diagnosis(name, f"JSON data{field_clause}", _EXPORT_ADVICE)


def _format_diagnosis(name: str, kind: str, advice: str) -> str:
    return f"{name} is not a trace: it seems to be {kind}. {advice}"
