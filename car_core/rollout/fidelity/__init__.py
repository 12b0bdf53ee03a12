"""Test, with no model call, whether a harness replays the agent that was recorded."""

from car_core.rollout.fidelity.report import FidelityFinding, FidelityReport

__all__ = ["FidelityFinding", "FidelityReport"]
