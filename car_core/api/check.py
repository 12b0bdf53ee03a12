"""The public `check` function."""

from car_core.api.common import run_job
from car_core.jobs.check import CheckJob
from car_core.jobs.harnesses import HarnessLike, as_harness
from car_core.rollout.fidelity import FidelityReport
from car_core.runtime.budget import Budget
from car_core.trace import Trace


def check(trace: Trace, harness: HarnessLike = None) -> FidelityReport:
    """Test whether `harness` replays the agent that recorded `trace`. No model is called."""
    return run_job(CheckJob(trace, as_harness(harness, trace)), Budget())
