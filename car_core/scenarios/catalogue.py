"""Find the sample runs, without importing their agents."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from car_core.errors import InputError
from car_core.importers import read_path
from car_core.paths import SAMPLES_DIRECTORY
from car_core.trace import Trace

if TYPE_CHECKING:
    from car_core.harness import Harness
    from car_core.rollout import Intervention
    from car_core.workspace import Workspace

_SCENARIO_ORDER = (
    "refund",
    "two_mistakes",
    "wrong_record",
    "research",
    "recovery",
    "always_fails",
    "smollm2",
)


@dataclass(frozen=True)
class Preset:
    """A labelled intervention that the sample's agent supports."""

    label: str
    intervention: Intervention


@dataclass(frozen=True)
class Sample:
    trace: Trace
    scenario: str
    """Name of the module that defines the sample's agent."""
    path: Path

    @property
    def story(self) -> str:
        return str(self.trace.metadata.get("story", ""))

    @cached_property
    def harness(self) -> Harness:
        harness: Harness = import_scenario(self.scenario).harness(self.trace)
        return harness

    @cached_property
    def presets(self) -> list[Preset]:
        get_presets = getattr(import_scenario(self.scenario), "presets", None)
        return list(get_presets(self.trace)) if get_presets else []


def samples() -> list[Sample]:
    """Return the first run of each scenario, followed by all other sample runs."""
    return list(_load_samples_by_id().values())


def find_sample(trace: Trace) -> Sample | None:
    """Return the sample with the same content hash as `trace`, or None.

    Metadata is not used, so a trace cannot select the code to run.
    """
    return _load_samples_by_id().get(trace.id)


def restore_stored_results(workspace: Workspace, traces: Iterable[Trace]) -> None:
    """Restore into `workspace` the bundled results of any samples in `traces`."""
    scenario_names = {sample.scenario for sample in map(find_sample, traces) if sample}
    for path in SAMPLES_DIRECTORY.rglob("*.dump"):
        if _get_scenario_name(path) in scenario_names:
            workspace.restore(path.read_bytes())


def list_scenario_files(names: Collection[str] = ()) -> dict[str, list[Path]]:
    """Return the trace files of each scenario in `names`, or of all if `names` is empty."""
    files: dict[str, list[Path]] = {name: [] for name in _SCENARIO_ORDER}
    for path in sorted(
        SAMPLES_DIRECTORY.rglob("*.jsonl"), key=lambda path: (len(path.suffixes), path)
    ):
        files.setdefault(_get_scenario_name(path), []).append(path)
    for name in filter(_has_module, names):
        if hasattr(import_scenario(name), "record"):  # a new scenario has no file yet
            files.setdefault(name, [])
    known_names = list(filter(_has_module, files))
    if unknown_names := set(names) - set(known_names):
        raise InputError(
            f"There is no sample {min(unknown_names)}. Pick from {', '.join(known_names)}."
        )
    return {name: files[name] for name in names or known_names}


def import_scenario(name: str) -> ModuleType:
    return import_module(f"{__package__}.{name}")


@cache
def _load_samples_by_id() -> dict[str, Sample]:
    first_samples, other_samples = [], []
    for scenario, paths in list_scenario_files().items():
        scenario_samples = [
            Sample(run, scenario, path) for path in paths for run in read_path(path).traces
        ]
        first_samples += scenario_samples[:1]
        other_samples += scenario_samples[1:]
    by_id: dict[str, Sample] = {}
    for sample in first_samples + other_samples:
        by_id.setdefault(sample.trace.id, sample)
    return by_id


def _has_module(name: str) -> bool:
    return name.isidentifier() and find_spec(f"{__package__}.{name}") is not None


def _get_scenario_name(path: Path) -> str:
    return path.relative_to(SAMPLES_DIRECTORY).parts[0].partition(".")[0]
