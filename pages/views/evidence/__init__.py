"""Widgets of the Evidence page."""
