"""The dependencies of a harness, and the fingerprints under which its work is stored."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from car_core.harness import Harness, Judge, SimulatedUser
from car_core.harness.mcp import McpTool
from car_core.models import Model, as_model
from car_core.runtime.dependencies import CodeDependency, CommandDependency, Dependency
from car_core.runtime.store import Store
from car_core.runtime.work_cache import WorkCache
from car_core.trace import compute_hash


@dataclass(frozen=True)
class HarnessDependencies:
    """The first item of each list is the Python code."""

    behaviour: list[Dependency]
    outcome: list[Dependency]

    def infer_inputs(self) -> None:
        for dependency in (*self.behaviour, *self.outcome):
            dependency.infer_inputs()


def track_harness(cache: WorkCache, harness: Harness) -> HarnessDependencies:
    user = harness.user.model if isinstance(harness.user, SimulatedUser) else harness.user
    models = harness.policy, harness.simulator, None if user in ("recorded", "none") else user
    tools = (tool.function for tool in harness.tool_settings.values())
    behaviour = [*(as_model(model) for model in models if model), harness.environment, *tools]
    outcome = harness.outcome
    return HarnessDependencies(
        _track_parts(cache, harness.behaviour_fingerprint, behaviour),
        [
            *_track_parts(cache, harness.outcome_fingerprint, []),
            cache.track_model(as_model(outcome.model)),
        ]
        if isinstance(outcome, Judge)
        else _track_parts(cache, harness.outcome_fingerprint, [outcome]),
    )


def resolve_stored_fingerprint(
    store: Store, run_id: str, fingerprint: str, legacy_fingerprint: str
) -> str:
    """Return the fingerprint under which the work of `run_id` is stored.

    A legacy fingerprint covers unrelated files and omits `revision`. The first `fingerprint` to
    meet it keeps it for good, and no other may use it.
    """
    alias_key = f"aliases/{compute_hash(run_id, fingerprint)}"
    if (alias := store.get_setting(alias_key)) is None:
        if (claimant := get_claimant(store, run_id, legacy_fingerprint)) is None:
            claimant = fingerprint
            claim_key = _build_claim_key(run_id, legacy_fingerprint)
            store.set_setting(claim_key, claimant)
            store.link_settings([claim_key], run_id)
        alias = legacy_fingerprint if claimant == fingerprint else compute_hash(fingerprint)
        if fingerprint != legacy_fingerprint:
            store.set_setting(alias_key, alias)
            store.link_settings([alias_key], run_id)
    return alias


def get_claimant(store: Store, run_id: str, legacy_fingerprint: str) -> str | None:
    """Return the fingerprint that `legacy_fingerprint` stands for in the work of `run_id`."""
    return store.get_setting(_build_claim_key(run_id, legacy_fingerprint))


def _build_claim_key(run_id: str, legacy_fingerprint: str) -> str:
    return f"claims/{compute_hash(run_id, legacy_fingerprint)}"


def _track_parts(cache: WorkCache, fingerprint: str, parts: Iterable[Any]) -> list[Dependency]:
    functions, dependencies = [], []
    for part in parts:
        if isinstance(part, Model):
            dependencies.append(cache.track_model(part))
        elif isinstance(part, McpTool) and part.server.command:
            process = part.server.command, part.server.cwd
            dependencies.append(cache.track(compute_hash(process), CommandDependency, *process))
        elif callable(part):
            functions.append(part)
    return [cache.track(fingerprint, CodeDependency, functions), *dict.fromkeys(dependencies)]
