"""The dashboard's caps, stored in the workspace so that every tab and restart has the same ones."""

from car_core.defaults import DEFAULT_MAX_COST
from car_core.runtime.budget import Budget
from car_core.workspace import Workspace

_MAX_CALLS_KEY = "caps/max_calls"
_MAX_COST_KEY = "caps/max_cost"


def load_caps(workspace: Workspace) -> Budget:
    max_calls, max_cost = map(workspace.get_setting, (_MAX_CALLS_KEY, _MAX_COST_KEY))
    return Budget(
        int(max_calls) if max_calls else None, float(max_cost) if max_cost else DEFAULT_MAX_COST
    )


def save_max_calls(workspace: Workspace, max_calls: int | None) -> None:
    """None removes the call cap."""
    workspace.set_setting(_MAX_CALLS_KEY, "" if max_calls is None else str(max_calls))


def save_max_cost(workspace: Workspace, max_cost: float | None) -> None:
    """None restores the default cost cap."""
    workspace.set_setting(_MAX_COST_KEY, "" if max_cost is None else str(max_cost))
