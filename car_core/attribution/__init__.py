"""Attribute a failure to steps: the decisive step, the point of commitment and Shapley values.

Only the result types are exported. The estimators import numpy, so jobs load them on first use.
"""

from car_core.attribution.grouping import CauseGroup, Causes, RunCause
from car_core.attribution.results import Blame, Commitment
from car_core.attribution.verdict import Cause

__all__ = ["Blame", "Cause", "CauseGroup", "Causes", "Commitment", "RunCause"]
