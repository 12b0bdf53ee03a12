"""The run under investigation, with its harness and derived values."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import streamlit as st

from car_core.errors import CarError
from car_core.harness import Harness, Rules
from car_core.jobs.cause import CauseJob
from car_core.jobs.preview import ReplayPreview
from car_core.trace import Trace
from pages.shared.evidence_outcome import apply_selected_outcome
from pages.shared.state import get_harness


@dataclass(frozen=True)
class InvestigationContext:
    trace: Trace
    harness: Harness | None
    harness_error: str | None = None
    """The error message if the run's harness failed to load."""

    @property
    def preview(self) -> ReplayPreview:
        """Cached, for forms and captions."""
        assert self.harness is not None
        return _get_preview(self.trace.id, self.harness.fingerprint, self.trace, self.harness)

    @property
    def already_passes(self) -> bool:
        """True if the harness's rules pass the run.

        Python scorers and judges are not run during rendering.
        """
        scorer = self.harness.scorer if self.harness and self.harness.outcome else None
        with suppress(CarError):
            return isinstance(scorer, Rules) and scorer(self.trace).passed
        return False

    @property
    def marked_step(self) -> int | None:
        """The only step that the harness can score, if it was created by marking a bad action."""
        if self.harness is None or not self.harness.turns:
            return None
        from car_core.harness_file.marking import get_marked_step

        return get_marked_step(self.harness)

    @cached_property
    def cause_job(self) -> CauseJob | None:
        return CauseJob(self.trace, self.harness) if self.harness else None

    def build_key(self, purpose: str) -> str:
        return f"{purpose}/{self.trace.id}/{self.harness and self.harness.fingerprint}"


def build_investigation_context(trace: Trace) -> InvestigationContext:
    try:
        return InvestigationContext(trace, apply_selected_outcome(trace, get_harness(trace)))
    except CarError as error:
        return InvestigationContext(trace, None, str(error))


@st.cache_resource(max_entries=32, show_spinner=False)
def _get_preview(run_id: str, fingerprint: str, _trace: Trace, _harness: Harness) -> ReplayPreview:
    return ReplayPreview(_trace, _harness)
