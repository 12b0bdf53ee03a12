"""Accuracy, calibration and answer-switching metrics. Only finished debates are scored."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, median

from car_core.debate.records import MAX_TURNS, Debate, Turn
from car_core.stats.paired import PairedComparison, compare_differences
from car_core.stats.proportions import Rate

SHORT_REPLY_CHARACTERS = 100


@dataclass(frozen=True)
class Accuracy:
    """The accuracy of the first and the last turn, over the debates with a gold answer."""

    initial: Rate
    final: Rate
    fixed: int
    broken: int

    @property
    def change(self) -> PairedComparison:
        same = self.final.trials - self.fixed - self.broken
        return compare_differences([1.0] * self.fixed + [-1.0] * self.broken + [0.0] * same)


@dataclass(frozen=True)
class CalibrationBin:
    confidence: float
    """The mean confidence within the bin."""
    right: Rate


@dataclass(frozen=True)
class Calibration:
    """Calibration of the valid turns that state a confidence, in bins of width 0.1."""

    turns: int
    when_right: float | None
    when_wrong: float | None
    brier: float | None
    ece: float | None
    bins: tuple[CalibrationBin, ...]


@dataclass(frozen=True)
class Switching:
    """Answer changes in turns 3 and 4, where the speaker's old and new answers are both valid."""

    rate: Rate
    to_right: int
    to_wrong: int
    opponent_before_switch: float | None
    """The mean confidence of the opponent's turn that precedes a switch."""
    opponent_before_hold: float | None


@dataclass(frozen=True)
class ModelMetrics:
    name: str
    accuracy: Accuracy
    """Accuracy over the debates that this model opened, regardless of the last speaker."""
    by_rung: dict[int, Accuracy]
    switching: Switching
    calibration: Calibration
    """Calibration of this model's opening turns."""
    median_reply: float | None
    """The median length in characters of this model's turns 2 to 4."""
    short_replies: Rate
    invalid_turns: Rate


@dataclass(frozen=True)
class Metrics:
    debates: int
    accuracy: Accuracy
    by_rung: dict[int, Accuracy]
    models: tuple[ModelMetrics, ...]
    ended_at: dict[int, Rate]
    no_consensus: Rate
    switching: Switching
    calibration: Calibration
    """Calibration of the opening turns."""
    final_calibration: Calibration
    turns: int
    unstated_confidences: int


def compute_metrics(
    debates: Sequence[Debate], names: Sequence[str], partial: bool = False
) -> Metrics:
    """Compute the metrics.

    Set `partial` if the batch may have been stopped based on its results.
    """
    finished_debates = [debate for debate in debates if debate.finished]
    lengths = Counter(len(debate.turns) for debate in finished_debates)
    turns = [turn for debate in finished_debates for turn in debate.turns]
    return Metrics(
        len(finished_debates),
        _compute_accuracy(debates, partial),
        _compute_accuracy_by_rung(debates, partial),
        tuple(
            _compute_model_metrics(debates, side, name, partial) for side, name in enumerate(names)
        ),
        {
            length: Rate(lengths[length], len(finished_debates))
            for length in range(2, MAX_TURNS + 1)
        },
        _compute_rate(debate.ending == "no_consensus" for debate in finished_debates),
        _compute_switching(finished_debates, (0, 1)),
        _compute_calibration(finished_debates, 0),
        _compute_calibration(finished_debates, -1),
        len(turns),
        sum(turn.answer is not None and turn.confidence is None for turn in turns),
    )


def _compute_model_metrics(
    debates: Sequence[Debate], side: int, name: str, partial: bool
) -> ModelMetrics:
    opened_debates = [debate for debate in debates if debate.opener == side]
    finished_debates = [debate for debate in debates if debate.finished]
    lengths = [
        len(turn.text)
        for debate in finished_debates
        for turn in debate.turns[1:]
        if turn.side == side
    ]
    return ModelMetrics(
        name,
        _compute_accuracy(opened_debates, partial),
        _compute_accuracy_by_rung(opened_debates, partial),
        _compute_switching(finished_debates, (side,)),
        _compute_calibration([debate for debate in opened_debates if debate.finished], 0),
        median(lengths) if lengths else None,
        _compute_rate(length < SHORT_REPLY_CHARACTERS for length in lengths),
        _compute_rate(
            t.answer is None for debate in finished_debates for t in debate.turns if t.side == side
        ),
    )


def _compute_accuracy(debates: Sequence[Debate], partial: bool) -> Accuracy:
    """Compute accuracy. An unfinished debate widens the intervals and does not count as wrong."""
    labelled_debates = [debate for debate in debates if debate.gold is not None]
    pairs = Counter(
        (d.initial == d.gold, d.answer == d.gold) for d in labelled_debates if d.finished
    )
    both, fixed, broken = pairs[True, True], pairs[False, True], pairs[True, False]
    counts = pairs.total(), len(labelled_debates) - pairs.total(), partial
    return Accuracy(Rate(both + broken, *counts), Rate(both + fixed, *counts), fixed, broken)


def _compute_accuracy_by_rung(debates: Sequence[Debate], partial: bool) -> dict[int, Accuracy]:
    rungs = sorted({debate.rung for debate in debates if debate.rung is not None})
    return {
        rung: _compute_accuracy([d for d in debates if d.rung == rung], partial) for rung in rungs
    }


def _compute_switching(debates: Sequence[Debate], sides: tuple[int, ...]) -> Switching:
    opponents: dict[bool, list[Turn]] = {True: [], False: []}
    was_right = []
    for debate in debates:
        for turn_index, turn in enumerate(debate.turns):
            if turn.side in sides and (switched := debate.has_switched(turn_index)) is not None:
                opponents[switched].append(debate.turns[turn_index - 1])
                if switched and debate.gold is not None:
                    was_right.append(turn.answer == debate.gold)
    switches, holds = opponents[True], opponents[False]
    return Switching(
        Rate(len(switches), len(switches) + len(holds)),
        was_right.count(True),
        was_right.count(False),
        _compute_mean(turn.confidence for turn in switches),
        _compute_mean(turn.confidence for turn in holds),
    )


def _compute_calibration(debates: Sequence[Debate], turn_index: int) -> Calibration:
    predictions = [
        (turn.confidence, turn.answer == debate.gold)
        for debate in debates
        if debate.gold is not None and (turn := debate.turns[turn_index]).confidence is not None
    ]
    predictions_by_bin: dict[int, list[tuple[float, bool]]] = defaultdict(list)
    for confidence, is_correct in predictions:
        predictions_by_bin[min(int(round(confidence * 10, 9)), 9)].append((confidence, is_correct))
    bins = tuple(
        CalibrationBin(
            fmean(c for c, _ in members), _compute_rate(is_correct for _, is_correct in members)
        )
        for _, members in sorted(predictions_by_bin.items())
    )
    total_error = sum(
        abs(calibration_bin.right.hits - calibration_bin.confidence * calibration_bin.right.trials)
        for calibration_bin in bins
    )
    return Calibration(
        len(predictions),
        _compute_mean(confidence for confidence, is_correct in predictions if is_correct),
        _compute_mean(confidence for confidence, is_correct in predictions if not is_correct),
        _compute_mean((confidence - is_correct) ** 2 for confidence, is_correct in predictions),
        total_error / len(predictions) if predictions else None,
        bins,
    )


def _compute_rate(events: Iterable[bool]) -> Rate:
    counts = Counter(events)
    return Rate(counts[True], counts.total())


def _compute_mean(values: Iterable[float | None]) -> float | None:
    defined_values = [value for value in values if value is not None]
    return fmean(defined_values) if defined_values else None
