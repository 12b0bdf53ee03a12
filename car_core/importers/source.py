"""Types shared by the format readers: the source file and its errors, records and formats."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from car_core.errors import InputError
from car_core.importers.limits import MAX_RECORDS, LimitError, create_count_limit_error
from car_core.importers.values import Json
from car_core.trace import Trace

_MAX_LISTED_ERRORS = 20


class Record(NamedTuple):
    location: str
    """Location in the file, such as "line 12". Empty if the file contains a single value."""
    value: Any


@dataclass
class Source:
    name: str
    errors: list[str] = field(default_factory=list)
    is_damaged: bool = False
    """True if part of the text was invalid JSON, so a multi-record run may be incomplete."""
    entry_count: int = 0

    @property
    def file_name(self) -> str:
        return PurePosixPath(self.name).name

    @property
    def skipped(self) -> list[str]:
        messages = self.errors[:_MAX_LISTED_ERRORS]
        if len(self.errors) > _MAX_LISTED_ERRORS:
            messages.append(
                f"{self.name}: {len(self.errors) - _MAX_LISTED_ERRORS:,} more were skipped."
            )
        return messages

    def count_entries(self, count: int) -> None:
        """Add `count` to `entry_count`, and raise LimitError if that exceeds MAX_RECORDS."""
        self.entry_count += count
        if self.entry_count > MAX_RECORDS:
            raise create_count_limit_error(self.name, MAX_RECORDS, "entries")

    def record_error(self, location: str, reason: str) -> None:
        self.errors.append(
            f"{self.name}, {location}: skipped. {reason}" if location else f"{self.name}: {reason}"
        )

    @contextmanager
    def capture_errors(self, location: str) -> Iterator[None]:
        """Record an InputError, TypeError or RecursionError at `location` and suppress it, so that
        the other runs still load. LimitError propagates.
        """
        try:
            yield
        except LimitError:
            raise
        except InputError as error:
            self.record_error(location, str(error))
        except TypeError, RecursionError:
            self.record_error(
                location, "A field holds the wrong kind of value. Export the run again."
            )


@dataclass(frozen=True)
class Format:
    matches: Callable[[Json], bool]
    read: Callable[[Any, Source], Iterable[Trace]]
    joins_records: bool = False
    """True if a run spans several records. `read` then receives the list of all records."""
    has_bookkeeping: bool = False
    """True if the format's files also contain typed records that are not messages."""
