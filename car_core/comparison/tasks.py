"""The tasks that harnesses are compared on."""

from collections.abc import Hashable, Sequence

from car_core.comparison.pairing import get_task_identity
from car_core.comparison.sides import deduplicate_names
from car_core.stats.clustered import compute_bonferroni_level, compute_min_tasks
from car_core.text import format_count
from car_core.trace import Trace, truncate_text

DEFAULT_REPEATS = 3


def select_distinct_tasks(runs: Sequence[Trace]) -> list[Trace]:
    """Return each task's first run, which supplies the opening, user brief and tool results."""
    first: dict[Hashable, Trace] = {}
    for run in runs:
        first.setdefault(get_task_identity(run), run)
    return list(first.values())


def build_task_ids(tasks: Sequence[Trace]) -> list[str]:
    """Return a unique id for each of `tasks`, used to pair the new runs."""
    return deduplicate_names(
        [task.task_id or truncate_text(task.request, 40) or "task" for task in tasks]
    )


def build_task_count_warning(task_count: int, contrast_count: int) -> str | None:
    """Return a warning if `task_count` is too small for any verdict, otherwise None."""
    if task_count >= (min_tasks := compute_min_tasks(compute_bonferroni_level(contrast_count))):
        return None
    return (
        f"{format_count(task_count, 'task')} can never give a verdict about tasks in "
        f"general, however often they run: that takes at least {min_tasks}. "
        "You will still see whether these tasks got worse."
    )
