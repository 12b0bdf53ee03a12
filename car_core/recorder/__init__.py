"""Record the model calls of an `openai`, `anthropic` or `ollama` client as native traces."""

from car_core.recorder.recorder import RecordedRun, record, record_run

__all__ = ["RecordedRun", "record", "record_run"]
