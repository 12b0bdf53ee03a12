"""What an interface may know about a replay before it starts a job. No model is called."""

from car_core.harness import Harness
from car_core.rollout.experiment import check_recording_fails
from car_core.rollout.replayer import Replayer
from car_core.runtime.execution import run_blocking
from car_core.trace import Trace


class ReplayPreview:
    """The agent as the harness would replay it."""

    def __init__(self, trace: Trace, harness: Harness) -> None:
        replayer = Replayer(trace, harness)
        self.harness = harness
        self.trace = replayer.trace
        """The recording, under the harness's system prompt."""
        self.policy = replayer.context.policy
        self.tool_schemas = replayer.context.schemas
        self.provenance = replayer.build_provenance(())


def is_recording_passed(trace: Trace, harness: Harness) -> bool:
    """Return True if the harness's rules or outcome function pass `trace`. A judge is not asked."""
    replayer = Replayer(trace, harness)
    return bool(run_blocking(replayer.session, lambda _: check_recording_fails(replayer)))
