"""Test fixes against the unchanged agent, and export them as pytest files."""
