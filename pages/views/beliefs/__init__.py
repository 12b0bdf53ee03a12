"""Widgets of the Beliefs page."""
