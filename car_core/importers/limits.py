"""Size and nesting limits for imported files. Each is far above any real log."""

from car_core.errors import InputError

MAX_FILE_BYTES = 500 * 10**6
MAX_UNPACKED_BYTES = 1000 * 10**6
"""Maximum total uncompressed size of one archive."""
MAX_RECORDS = 1_000_000
"""Maximum number of lines of a JSON Lines file, and of list entries that are searched for runs."""
MAX_FILES = 100_000
MAX_ARCHIVE_NESTING = 3


class LimitError(InputError):
    """A limit was exceeded. The entire file is rejected, with no partial recovery."""


def create_count_limit_error(name: str, max_count: int, noun: str) -> LimitError:
    return LimitError(
        f"{name} holds more than the limit of {max_count:,} {noun}. "
        "Check that it is a trace, and split it into smaller files."
    )


def create_size_limit_error(name: str, max_bytes: int, verb: str = "is") -> LimitError:
    return LimitError(
        f"{name} {verb} more than the limit of {max_bytes // 10**6:,} MB. "
        "Split it into smaller files and load their folder."
    )
