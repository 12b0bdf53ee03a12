"""Load a run's evidence settings and audit, and render HTML with clickable links."""

from collections.abc import Callable
from contextlib import suppress

import streamlit as st

from car_core.errors import CarError
from car_core.evidence import Audit, audit_run
from car_core.jobs.evidence_settings import EvidenceSettings, load_evidence_settings
from car_core.trace import Trace
from car_core.workspace import RunSummary
from pages.shared.component import register_component
from pages.shared.state import get_app_context, get_harness

_MAX_CACHED_AUDITS = 16


def get_evidence_settings(trace: Trace) -> EvidenceSettings:
    harness = None
    with suppress(CarError):  # a broken harness is reported where it is needed, for a replay
        harness = get_harness(trace)
    return load_evidence_settings(get_app_context().workspace, trace, harness)


def get_audit(trace: Trace) -> Audit:
    """Return the cached audit of `trace` under the rules that the Evidence page shows for it."""
    settings, cache = (
        get_evidence_settings(trace),
        st.session_state.setdefault("evidence_audits", {}),
    )
    if (key := (trace.id, settings.key)) not in cache:
        if len(cache) >= _MAX_CACHED_AUDITS:
            cache.clear()
        cache[key] = audit_run(trace, settings.rules, settings.kinds)
    result: Audit = cache[key]
    return result


def list_sibling_runs(trace: Trace) -> list[RunSummary]:
    return get_app_context().workspace.list_file_runs(trace)


def render_linked_html(markup: str, key: str, height: int, on_click: Callable[[str], None]) -> None:
    """Render `markup`, which must already be escaped.

    `on_click` receives the clicked element's `data-go` value.
    """
    data = {"markup": markup, "height": height}
    component_state = register_component("evidence", "ev-mount")(
        data=data, key=key, on_followed_change=lambda: None
    )
    if component_state.get("followed"):
        on_click(str(component_state["followed"].get("go")))
        st.rerun()
