"""The sample runs, and the agents that generated them.

`sample_traces/NAME.jsonl`, `NAME.*.jsonl` and `NAME/*.jsonl` belong to the module NAME of this
package, which is imported only when one of them is replayed or regenerated. It defines:

- `harness(trace) -> Harness`;
- `record() -> {path in sample_traces: runs}`, which runs the agent to make the files;
- optionally `presets(trace) -> list[Preset]`, and `NEEDS_SERVER = True` for a real model.

A run's `metadata["story"]` says in a sentence what happens in it. Results stored with
`Workspace.dump` go beside the runs, as `NAME.dump`, `NAME.*.dump` or `NAME/*.dump`.
"""

from car_core.scenarios.catalogue import (
    Preset,
    Sample,
    find_sample,
    restore_stored_results,
    samples,
)

__all__ = ["Preset", "Sample", "find_sample", "restore_stored_results", "samples"]
