"""Typed access to stored results, and the one rule for when a result replaces another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from car_core.attribution.results import Estimate
from car_core.harness import Harness
from car_core.jobs.freshness import is_result_current, record_revisions
from car_core.rollout.dependencies import get_claimant, resolve_stored_fingerprint
from car_core.runtime.work_cache import current_cache
from car_core.trace import compute_hash
from car_core.workspace import StoredResult, Workspace


@dataclass(frozen=True)
class ResultKind[T]:
    name: str
    """Part of the workspace format."""
    result_type: type[T]
    is_partial: Callable[[T], bool]
    count_samples: Callable[[T], int]
    """How much data a result rests on, such as its scored rollouts."""

    def save(
        self, workspace: Workspace, owner: str, key: str, result: T, harness: Harness | None = None
    ) -> None:
        """Store `result`, unless the stored one under the same `key` and `harness` ranks higher.

        A complete result ranks above a partial one, then the one with more samples. A partial
        result with no samples is never stored. An outdated result has no rank, and a complete
        redraw replaces any result. A withheld verdict has no rank, and replaces any result too.
        """
        cache = current_cache.get()
        is_redrawn = cache is not None and cache.redraw and not self.is_partial(result)
        stored = None if is_redrawn else self.load(workspace, owner, key, harness)
        min_rank = (False, 1) if stored is None or _is_withheld(stored) else self._get_rank(stored)
        if _is_withheld(result) or self._get_rank(result) >= min_rank:
            fingerprint = harness.fingerprint if harness else ""
            workspace.save_result(owner, self.name, result, key, fingerprint)
            record_revisions(
                workspace, owner, compute_hash(owner, self.name, key, fingerprint), harness
            )

    def load(
        self, workspace: Workspace, owner: str, key: str, harness: Harness | None = None
    ) -> T | None:
        """Return the result that `save` stored under the same arguments, unless it is outdated."""
        for fingerprint in _list_fingerprints(workspace, owner, harness) if harness else [""]:
            result = workspace.load_result(owner, self.name, self.result_type, key, fingerprint)
            if result is not None:
                result_id = compute_hash(owner, self.name, key, fingerprint)
                return result if is_result_current(workspace, owner, result_id, harness) else None
        return None

    def list_entries(
        self, workspace: Workspace, owner: str, harness: Harness | None = None
    ) -> list[StoredResult[T]]:
        """Return the results of `owner`, newest first: those made under `harness`, or else all.

        Results are left out if a file or model that they depend on has changed.
        """
        fingerprints: Sequence[str | None] = (
            _list_fingerprints(workspace, owner, harness) if harness else [None]
        )
        entries: dict[tuple[str, str], StoredResult[T] | None] = {}
        for fingerprint in fingerprints:
            for entry in workspace.load_results(owner, self.name, self.result_type, fingerprint):
                result_id = compute_hash(owner, self.name, entry.key, entry.harness)
                is_current = is_result_current(workspace, owner, result_id, harness)
                claimant = get_claimant(workspace, owner, entry.harness) or entry.harness
                if entry.harness == fingerprints[0]:
                    claimant = entry.harness
                current_entry = replace(entry, harness=claimant) if is_current else None
                entries.setdefault((entry.key, claimant), current_entry)
        return sorted(filter(None, entries.values()), key=lambda entry: -entry.saved_at)

    def load_latest(
        self, workspace: Workspace, owner: str, harness: Harness | None = None
    ) -> T | None:
        """Return the newest complete result under any key, or else the newest partial one."""
        entries = self.list_entries(workspace, owner, harness)
        complete_results = (entry.value for entry in entries if not self.is_partial(entry.value))
        return next(complete_results, entries[0].value) if entries else None

    def _get_rank(self, result: T) -> tuple[bool, int]:
        return not self.is_partial(result), self.count_samples(result)


def _is_withheld(result: object) -> bool:
    return isinstance(result, Estimate) and not result.provenance.faithful


def _list_fingerprints(workspace: Workspace, owner: str, harness: Harness) -> Sequence[str]:
    """Return the fingerprint of `harness`, then the one that release 0.1 used, if that differs."""
    fingerprint, legacy_fingerprint = harness.fingerprint, harness.legacy_fingerprint
    if fingerprint == legacy_fingerprint:
        return [fingerprint]
    return fingerprint, resolve_stored_fingerprint(
        workspace, owner, fingerprint, legacy_fingerprint
    )
