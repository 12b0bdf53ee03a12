"""The errors that users see. Each message names the cause and the next step."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class CarError(Exception):
    """Base class of user-facing errors, which are shown without a traceback."""

    partial: object = None
    """The job's partial result at the time of the error."""


class InputError(CarError, ValueError):
    """A file, harness or argument cannot be used as given."""


class ProviderError(CarError):
    """A non-retryable provider failure, such as an invalid API key. It aborts the job."""


class WorkspaceError(CarError):
    """The workspace cannot be read or written."""


def format_validation_error(error: ValidationError) -> str:
    """Format the first three validation errors. Input values are omitted: they may be secret."""
    return "; ".join(
        f"{'.'.join(map(str, detail['loc'])) or 'top level'}: "
        + (
            "unknown key" if detail["type"] in _UNKNOWN_KEY_ERROR_TYPES else detail["msg"]
        ).removeprefix("Value error, ")
        for detail in error.errors()[:3]
    )


_UNKNOWN_KEY_ERROR_TYPES = ("extra_forbidden", "unexpected_keyword_argument")
