"""Widgets of the Investigate page."""
