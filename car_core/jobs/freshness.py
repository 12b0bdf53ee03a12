"""Record the revisions that a stored result was made under, and check that they are current."""

from car_core.harness import Harness
from car_core.json_codec import from_json, to_json
from car_core.rollout.dependencies import track_harness
from car_core.runtime.revisions import FIRST_REVISION, are_revisions_current, build_record_key
from car_core.runtime.work_cache import WorkCache, current_cache
from car_core.workspace import Workspace


def record_revisions(
    workspace: Workspace, owner: str, result_id: str, harness: Harness | None
) -> None:
    """Store the revisions of `harness` and of everything that the current job has used."""
    cache = current_cache.get() or WorkCache(workspace)
    if harness:
        track_harness(cache, harness)
    _store_revisions(workspace, owner, result_id, cache.save_revisions())


def is_result_current(
    workspace: Workspace, owner: str, result_id: str, harness: Harness | None
) -> bool:
    """A result with no recorded revisions is assigned the first revision of `harness`."""
    if stored := workspace.get_setting(f"result revisions/{result_id}"):
        return are_revisions_current(workspace, from_json(stored))
    if harness is None:
        return True
    track_harness(cache := WorkCache(workspace), harness).infer_inputs()
    revisions = dict.fromkeys(cache.save_revisions(), FIRST_REVISION)
    _store_revisions(workspace, owner, result_id, revisions)
    return are_revisions_current(workspace, revisions)


def _store_revisions(
    workspace: Workspace, owner: str, result_id: str, revisions: dict[str, str]
) -> None:
    key = f"result revisions/{result_id}"
    workspace.link_settings([key, *map(build_record_key, revisions)], owner)
    workspace.set_setting(key, to_json(revisions).decode())
