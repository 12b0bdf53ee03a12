"""Widgets of the Debate page."""
