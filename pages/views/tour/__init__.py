"""Widgets of the Tour page."""
