"""Paths of the dashboard's files and the samples, in a checkout or an installed wheel."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).resolve().parent

APP_DIRECTORY = (
    _PACKAGE_DIRECTORY / "_app"
    if (_PACKAGE_DIRECTORY / "_app" / "app.py").exists()
    else _PACKAGE_DIRECTORY.parent
)
SAMPLES_DIRECTORY = APP_DIRECTORY / "sample_traces"
