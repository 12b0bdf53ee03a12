"""The format-independent data model of a report. All strings are plain text, not markup."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from car_core.stats.proportions import Interval, Rate
from car_core.trace import Message

Tone = Literal["passed", "failed", "inconclusive"]


@dataclass(frozen=True)
class Estimate:
    text: str
    value: float | None
    interval: Interval | None = None
    """The 95% interval."""
    samples: int | None = None
    tone: Tone | None = None
    """If set, the estimate is a proportion and is rendered as a bar of this colour."""

    @classmethod
    def from_rate(cls, rate: Rate, tone: Tone) -> Estimate:
        return cls(str(rate), rate.value, rate.interval, rate.trials, tone)

    def __str__(self) -> str:
        return self.text


Cell = str | int | Estimate


@dataclass(frozen=True)
class Table:
    """A table in which the first cell of each row is the row's label."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]


@dataclass(frozen=True)
class Section:
    kind: str
    title: str
    sentence: str
    tables: Sequence[Table] = ()
    notes: Sequence[str] = ()
    source: str = ""
    """The provenance of the numbers: sample size, agent, simulated components and cost."""
    figure: Any = None
    """A Plotly figure of the data in `tables`."""
    method: str = ""


@dataclass(frozen=True)
class Document:
    title: str
    outcome: str
    passed: bool | None
    verdict: Sequence[str]
    """The conclusion, followed by its supporting sentences."""
    facts: dict[str, str]
    messages: Sequence[Message]
    opening: int
    sections: Sequence[Section]
    methods: Sequence[str]
    cause: dict[str, Any] | None
    notes: Sequence[str]
    is_masked: bool

    @property
    def blamed_step(self) -> int | None:
        is_committed = self.cause is not None and self.cause["status"] == "committed"
        return self.cause["step"] if self.cause and is_committed else None

    @property
    def numbered_messages(self) -> list[tuple[int | None, Message]]:
        """The `(step, message)` pairs. `step` is None in the opening context."""
        numbered, step = [], -1
        for index, message in enumerate(self.messages):
            step += message["role"] == "assistant" and index >= self.opening
            numbered.append((step if step >= 0 else None, message))
        return numbered

    @property
    def masking(self) -> str:
        if self.is_masked:
            return "Credentials, e-mail addresses and card numbers are masked. Names are not."
        return "Secrets in the run are NOT masked."
