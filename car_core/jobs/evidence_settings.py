"""Save and load the evidence rules and tool kinds that apply to a file's runs."""

import json
from dataclasses import dataclass, field
from typing import Any

from car_core.evidence import EvidenceRule, parse_rules
from car_core.harness import Harness
from car_core.runtime.store import decode_dataclass
from car_core.trace import ToolKind, Trace, as_text, compute_hash
from car_core.workspace import Workspace
from car_core.workspace.scoped_settings import Scope

_SETTING_KEY = "evidence"


@dataclass(frozen=True)
class EvidenceSettings:
    tables: list[dict[str, Any]] = field(default_factory=list)
    kinds: dict[str, ToolKind] = field(default_factory=dict)

    @property
    def rules(self) -> tuple[EvidenceRule, ...]:
        return parse_rules(self.tables)

    @property
    def key(self) -> str:
        return compute_hash(self.tables, self.kinds)


def load_evidence_settings(
    workspace: Workspace | None, trace: Trace, harness: Harness | None = None
) -> EvidenceSettings:
    """Return the settings saved for the source file of `trace`, or else those of `harness`."""
    if workspace is not None and (
        stored_json := workspace.scoped_settings.get_value(
            _SETTING_KEY, _get_scope(workspace, trace)
        )
    ):
        return decode_dataclass(EvidenceSettings, json.loads(stored_json))
    if harness is None:
        return EvidenceSettings()
    return EvidenceSettings([dict(table) for table in harness.evidence], dict(harness.kinds))


def save_evidence_settings(
    workspace: Workspace, trace: Trace, settings: EvidenceSettings | None
) -> None:
    """Store `settings` for the source file of `trace`.

    If `settings` is None, clear them so that `Harness.evidence` applies.
    """
    text = as_text({"tables": settings.tables, "kinds": settings.kinds}) if settings else ""
    workspace.scoped_settings.set_value(_SETTING_KEY, _get_scope(workspace, trace), text)


def _get_scope(workspace: Workspace, trace: Trace) -> Scope:
    file_name = workspace.find_file(trace)
    return Scope(file_name) if file_name else Scope(None, trace.id)
