"""Defaults that the dashboard, the command line and the API share."""


class DefaultCap(float):
    """A cap that the user did not set. Its type tells it from an explicit cap of the same value."""


DEFAULT_MAX_COST: float = DefaultCap(5)
DEFAULT_ROLLOUTS = 30

FIRST_RUN_ENV_VAR = "CAR_WORKBENCH_FIRST_RUN"
"""The environment variable through which the CLI tells the dashboard which run to open."""
