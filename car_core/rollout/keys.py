"""The keys under which one run's rollouts and scores are stored."""

from collections.abc import Iterable
from typing import Any

from car_core.file_access import AccessLog
from car_core.harness import Harness, Rules
from car_core.models import AnyModel, compute_fingerprint
from car_core.rollout.dependencies import resolve_stored_fingerprint, track_harness
from car_core.runtime.dependencies import Dependency, ModelDependency
from car_core.runtime.work_cache import WorkCache, join_revisions
from car_core.trace import Trace, compute_hash


class RolloutKeys:
    def __init__(
        self,
        cache: WorkCache,
        trace: Trace,
        harness: Harness,
        outcome_reads_environment: bool,
        request_changes: Iterable[object] = (),
    ) -> None:
        """An outcome that reads the environment cannot rescore, so it is part of the key."""
        self.cache, self.dependencies = cache, track_harness(cache, harness)
        legacy_outcome = harness.compute_outcome_fingerprint(legacy=True)
        behaviour_fingerprint = resolve_stored_fingerprint(
            cache.store,
            trace.id,
            harness.behaviour_fingerprint,
            harness.compute_behaviour_fingerprint(legacy=True),
        )
        outcome_fingerprint = resolve_stored_fingerprint(
            cache.store, trace.id, harness.outcome_fingerprint, legacy_outcome
        )
        self._scope_hash = compute_hash(
            (
                list(map(_strip_wire_fields, trace.tools)),
                trace.settings,
                trace.user_brief,
                trace.ending_tools,
            ),
            behaviour_fingerprint,
            outcome_fingerprint if outcome_reads_environment else None,
            *request_changes,
        )
        scorer = harness.outcome and harness.scorer
        rule_inputs = scorer.list_scoring_inputs(trace) if isinstance(scorer, Rules) else ()
        self._scoring_hash = compute_hash(
            outcome_fingerprint, trace.reference_actions, *rule_inputs
        )
        is_adopted = harness.revision is None or outcome_fingerprint == legacy_outcome
        self.judge_salt = [] if is_adopted else [harness.revision]
        """Separates a judge's replies by `Harness.revision`, except those of adopted work."""
        self._key_dependencies = [*self.dependencies.behaviour]
        if outcome_reads_environment:
            self._key_dependencies += self.dependencies.outcome
        self._scope = cache.create_scope(self._key_dependencies)
        self._servers: set[ModelDependency] = set()
        self._add_servers([*self._key_dependencies, *self.dependencies.outcome])

    @property
    def scoring_hash(self) -> str:
        """Stored with each rollout. One with another value is scored again."""
        return self._scoring_hash + join_revisions(self.dependencies.outcome)

    def compute_storage_key(self, rollout_id: str, policy_override: AnyModel | None) -> str:
        if policy_override is None:
            return self._scope + compute_hash(rollout_id, self._scope_hash, None)
        dependency = self.cache.track_model(policy_override)
        self._add_servers([dependency])
        scope = self.cache.create_scope([*self._key_dependencies, dependency])
        fingerprint = compute_fingerprint(policy_override)
        return scope + compute_hash(rollout_id, self._scope_hash, fingerprint)

    def get_sampling_log(self, policy_override: AnyModel | None) -> AccessLog | None:
        """Return the log for the files that a rollout reads."""
        override_log = self.cache.track_model(policy_override).log if policy_override else None
        return override_log or self.dependencies.behaviour[0].log

    @property
    def are_servers_checked(self) -> bool:
        return all(server.is_checked for server in self._servers)

    async def check_servers(self) -> None:
        """Ask each model server, once per job, which model it has."""
        for server in [*self._servers]:
            await server.check_server()

    def _add_servers(self, dependencies: Iterable[Dependency]) -> None:
        self._servers.update(d for d in dependencies if isinstance(d, ModelDependency))


def _strip_wire_fields(tool: dict[str, Any]) -> dict[str, Any]:
    """Return `tool` as release 0.1 imported it, so that importing a log again keeps its keys."""
    if "native" not in tool and "strict" not in tool.get("function", ()):
        return tool
    function = {key: value for key, value in tool["function"].items() if key != "strict"}
    return {key: value for key, value in tool.items() if key != "native"} | {"function": function}
