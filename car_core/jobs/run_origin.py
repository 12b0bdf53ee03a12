"""Store how Compare produced a run, so that its harness can be rebuilt after a restart."""

from collections.abc import Callable
from dataclasses import dataclass

from car_core.comparison.scoring import replace_scorer
from car_core.comparison.variants import Variant
from car_core.harness import Harness
from car_core.jobs.harnesses import as_harness
from car_core.jobs.result_kind import ResultKind
from car_core.trace import Trace
from car_core.workspace import Workspace


@dataclass(frozen=True)
class RunOrigin:
    task_run_id: str
    """The recorded run that supplied the task. Its harness is the baseline."""
    task_source: str | None = None
    variant: Variant | None = None
    harness_path: str | None = None
    """A harness file that replaced the baseline, except for its outcome rule."""

    def build_harness(
        self, workspace: Workspace, get_harness: Callable[[Trace], Harness | None]
    ) -> Harness | None:
        """Return None if the task's run or its harness no longer exists."""
        if not workspace.has_run(self.task_run_id):
            return None
        task = workspace.load_trace(self.task_run_id, self.task_source)
        if (baseline := get_harness(task)) is None:
            return None
        if self.harness_path:
            return replace_scorer(as_harness(self.harness_path, task), baseline)
        return self.variant.apply(baseline, task) if self.variant else baseline


RUN_ORIGINS = ResultKind(
    "run origin", RunOrigin, is_partial=lambda _: False, count_samples=lambda _: 1
)
