"""Policy, tools, user and outcome: what a replay needs beyond the log."""

from car_core.harness.judge import Judge
from car_core.harness.model import Harness, SimulatedUser, Tool
from car_core.harness.outcome import Outcome
from car_core.harness.rules import Rule, Rules
from car_core.harness.schemas import build_tool_schemas
from car_core.harness.writes import is_error_result

__all__ = [
    "Harness",
    "Judge",
    "Outcome",
    "Rule",
    "Rules",
    "SimulatedUser",
    "Tool",
    "build_tool_schemas",
    "is_error_result",
]
