"""Pair the runs of different sides by task."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

from car_core.comparison.sides import Side, find_varying_fields, get_field_value
from car_core.errors import InputError
from car_core.trace import Trace, compute_hash, truncate_text

PAIR_AUTO, PAIR_BY_TASK_ID, PAIR_BY_OPENING, UNPAIRED = "auto", "task_id", "opening", "none"
_PAIRING_DESCRIPTIONS = {PAIR_BY_TASK_ID: "task id", PAIR_BY_OPENING: "identical opening message"}

TaskKeyFunction = Callable[[Trace], Hashable | None]


@dataclass(frozen=True)
class Task:
    name: str
    runs: tuple[list[Trace], ...]
    """One list per side, empty if that side did not run the task."""

    @property
    def request(self) -> str:
        return next(run.request for runs in self.runs for run in runs)

    def get_results(self, side: int) -> list[bool | None]:
        return [run.passed for run in self.runs[side]]


@dataclass(frozen=True)
class Pairing:
    by: str
    """`task_id`, `opening`, a metadata field, or `none`."""
    tasks: list[Task]
    notes: list[str] = field(default_factory=list)

    @property
    def wording(self) -> str:
        return _PAIRING_DESCRIPTIONS.get(self.by, self.by)


def get_opening_key(run: Trace) -> str | None:
    """Hash the last opening user message. The system prompt is configuration, so it is excluded."""
    user_texts = [
        " ".join(m["content"].split()) for m in run.opening_context if m["role"] == "user"
    ]
    return compute_hash(user_texts[-1]) if user_texts and user_texts[-1] else None


def _get_opening_and_brief_key(run: Trace) -> Hashable | None:
    """Include the user brief, because a simulated user can open two tasks identically."""
    return (opening, run.user_brief) if (opening := get_opening_key(run)) else None


def get_task_id_key(run: Trace) -> Hashable | None:
    """Return the task id with its domain, because benchmarks reuse ids across domains."""
    if run.task_id is None:
        return None
    return run.task_id, get_field_value(run, "domain")


def get_task_identity(run: Trace) -> Hashable:
    """Return the task id key, else the opening key, else a key unique to `run`."""
    return get_task_id_key(run) or _get_opening_and_brief_key(run) or id(run)


def pair_runs(sides: Sequence[Side], by: str = PAIR_AUTO) -> Pairing:
    notes = []
    for method in (
        (PAIR_BY_TASK_ID, PAIR_BY_OPENING) if by == PAIR_AUTO else () if by == UNPAIRED else (by,)
    ):
        tasks = _group_tasks(sides, _select_key_function(method, sides), method)
        shared_tasks = [task for task in tasks if task.runs[0] and any(task.runs[1:])]
        if (
            shared_tasks
            and by == PAIR_AUTO
            and method == PAIR_BY_TASK_ID
            and all(map(_has_different_briefs, shared_tasks))
        ):
            notes.append("The files share task ids, but give those tasks different user briefs.")
        elif shared_tasks or (len(sides) == 1 and by != PAIR_AUTO):
            if (
                method == PAIR_BY_TASK_ID
                and shared_tasks
                and all(map(_has_different_openings, shared_tasks))
            ):
                notes.append(
                    "No task opens with the same message on both sides. Check that the files "
                    "mean the same tasks by their ids."
                )
            return Pairing(method, tasks, notes)
    if by not in (PAIR_AUTO, UNPAIRED):
        fields = ", ".join(
            [
                PAIR_BY_TASK_ID,
                PAIR_BY_OPENING,
                *find_varying_fields([r for s in sides for r in s.runs]),
            ]
        )
        raise InputError(
            f"No run shares its {_PAIRING_DESCRIPTIONS.get(by, by)} with a run of another side. "
            f"Pair by one of: {fields}; or by {UNPAIRED} to compare unpaired."
        )
    return Pairing(UNPAIRED, _group_tasks(sides, lambda run: None, UNPAIRED), notes)


def _select_key_function(method: str, sides: Sequence[Side]) -> TaskKeyFunction:
    runs = [run for side in sides for run in side.runs]
    if method == PAIR_BY_TASK_ID:
        return (
            get_task_id_key
            if all(get_field_value(r, "domain") for r in runs)
            else lambda run: run.task_id
        )
    if method == PAIR_BY_OPENING:
        return (
            _get_opening_and_brief_key if all(run.user_brief for run in runs) else get_opening_key
        )
    return lambda run: get_field_value(run, method)


def _group_tasks(sides: Sequence[Side], key: TaskKeyFunction, method: str) -> list[Task]:
    groups: dict[Hashable, tuple[list[Trace], ...]] = defaultdict(lambda: tuple([] for _ in sides))
    for side_index, side in enumerate(sides):
        for run in (*side.runs, *side.pending):
            task_key = key(run)
            groups[(side_index, get_task_identity(run)) if task_key is None else (task_key,)][
                side_index
            ].append(run)
    return [
        Task(_get_task_name(next(filter(None, runs))[0], method), runs) for runs in groups.values()
    ]


def _get_task_name(run: Trace, method: str) -> str:
    field_text = (
        None
        if method in (PAIR_BY_TASK_ID, PAIR_BY_OPENING, UNPAIRED)
        else get_field_value(run, method)
    )
    return truncate_text(field_text or run.task_id or run.request or run.title, 60)


def _has_different_openings(task: Task) -> bool:
    """Return True if the first side shares no opening with another.

    Simulated openings vary anyway, so a task with a user brief gives False.
    """
    if any(run.user_brief for runs in task.runs for run in runs):
        return False
    first, *others = (set(map(get_opening_key, runs)) for runs in task.runs if runs)
    return not any(first & openings for openings in others)


def _has_different_briefs(task: Task) -> bool:
    first, *others = ({run.user_brief for run in runs} for runs in task.runs if runs)
    return all(None not in first | briefs and not first & briefs for briefs in others)
