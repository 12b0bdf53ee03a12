"""Read and write the TOML of a harness file."""

import tomllib
from pathlib import Path

import tomli_w
from pydantic import ValidationError

from car_core.errors import InputError, format_validation_error
from car_core.harness_file.schema import VERSION, HarnessFile

MAX_BYTES = 2_000_000


def read_harness_file(path: Path) -> HarnessFile:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(
            f"Cannot read the harness {path}: {error.strerror}. Check the path."
        ) from None
    return parse_harness_file(data, path.name)


def parse_harness_file(data: bytes | str, name: str = "The harness file") -> HarnessFile:
    """Parse and validate TOML `data` without running any code. `name` is used in error messages."""
    if len(data) > MAX_BYTES:
        raise InputError(f"{name} is over {MAX_BYTES // 10**6} MB. Is it the right file?")
    try:
        document = tomllib.loads(data if isinstance(data, str) else data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except ValueError as error:
        raise InputError(f"{name} is not valid TOML: {error}. Correct it there.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply. Is it the right file?") from None
    if isinstance(version := document.get("version"), int) and version != VERSION:
        raise InputError(
            f"{name} has format version {version!r:.20}, and this program reads version "
            f"{VERSION}. Upgrade car-workbench to use it."
        )
    try:
        return HarnessFile.model_validate(document)
    except ValidationError as error:
        raise InputError(
            f"{name} has a mistake: {format_validation_error(error)}. Correct it."
        ) from None


def to_toml(file: HarnessFile) -> str:
    document = {"version": VERSION} | file.model_dump(exclude_defaults=True, exclude_none=True)
    try:
        single_line_toml = tomli_w.dumps(document)
        # Multi-line strings read better, but would lose a carriage return.
        return (
            single_line_toml
            if "\\r\\n" in single_line_toml
            else tomli_w.dumps(document, multiline_strings=True)
        )
    except TypeError:
        raise InputError("TOML cannot hold a null. Remove that value from the harness.") from None
