"""Find the decisive step: the one that gave away the most pass probability."""

from car_core.attribution.decisive.result import DecisiveStatus, DecisiveStep, RedrawGroup

__all__ = ["DecisiveStatus", "DecisiveStep", "RedrawGroup"]
