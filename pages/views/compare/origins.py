"""Find the harness and evidence rules of a run that Compare generated or rescored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from car_core.comparison import Comparison, Side
from car_core.comparison.tasks import build_task_ids
from car_core.comparison.variants import build_configured_opening, compare_configurations
from car_core.harness import Harness
from car_core.jobs.evidence_settings import EvidenceSettings, load_evidence_settings
from car_core.jobs.run_origin import RUN_ORIGINS, RunOrigin
from car_core.jobs.variants import load_variants
from car_core.trace import Trace
from pages.shared.state import get_app_context, get_harness
from pages.views.compare.harnesses import list_saved_harness_files


@dataclass(frozen=True)
class RunOrigins:
    find_origin: Callable[[str, Trace], RunOrigin | None]
    """Maps a side's name and one of its runs to the run's origin."""

    def get_harness(self, side_name: str, run: Trace) -> Harness | None:
        origin = self.find_origin(side_name, run)
        return origin.build_harness(get_app_context().workspace, get_harness) if origin else None

    def add_to_workspace(self, side_name: str, run: Trace) -> None:
        """Store `run` and its origin. A stored run is skipped, to keep its recorded details."""
        workspace = get_app_context().workspace
        if not workspace.has_run(run.id):
            origin = self.find_origin(side_name, run)
            workspace.add([run])
            if origin:
                RUN_ORIGINS.save(workspace, run.id, "", origin)

    def load_evidence_settings(self, sides: Sequence[Side]) -> EvidenceSettings:
        """Return the settings that the Evidence page uses for the first side that has rules."""
        workspace, settings_by_side = get_app_context().workspace, []
        for side in sides:
            if side.runs and (origin := self.find_origin(side.name, side.runs[0])):
                run = workspace.load_trace(origin.task_run_id, origin.task_source)
                settings_by_side.append(load_evidence_settings(workspace, run, get_harness(run)))
        return max(
            settings_by_side,
            key=lambda settings: (bool(settings.tables), bool(settings.kinds)),
            default=EvidenceSettings(),
        )


def _find_recorded_origin(_: str, run: Trace) -> RunOrigin | None:
    """Find the recorded form of `run`. Rescoring changes `passed`, which is part of the id."""
    workspace = get_app_context().workspace
    run_ids = (replace(run, passed=passed).id for passed in (run.passed, True, False, None))
    return next((RunOrigin(i, run.source) for i in run_ids if workspace.has_run(i)), None)


RECORDED_ORIGINS = RunOrigins(_find_recorded_origin)


def build_generated_origins(comparison: Comparison, tasks: Sequence[Trace]) -> RunOrigins:
    """Return the origins of the runs that `comparison` generated from `tasks`."""
    tasks_by_id = dict(zip(build_task_ids(tasks), tasks, strict=True))
    sides = {side.name: side for side in comparison.sides}

    def find_origin(side_name: str, run: Trace) -> RunOrigin | None:
        if (task := tasks_by_id.get(run.task_id or "")) is None:
            return None
        origin = RunOrigin(task.id, task.source, sides[side_name].variant)
        if origin.variant or side_name == comparison.sides[0].name:
            return origin
        if harness_path := list_saved_harness_files().get(side_name):
            return replace(origin, harness_path=str(harness_path))
        # Format version 1 stored only a variant's name, which may since have been reused.
        variant = load_variants(get_app_context().workspace, tasks[0]).get(side_name)
        if variant and (baseline := get_harness(task)):
            opening = build_configured_opening(task, variant.apply(baseline, task))
            return (
                None if compare_configurations(opening, run) else replace(origin, variant=variant)
            )
        return None

    return RunOrigins(find_origin)
