"""The model calls of one rollout: their seeds, cache keys and usage."""

from collections import Counter
from collections.abc import Sequence
from zlib import crc32

from car_core.models import AnyModel, InfrastructureError, Model, ModelResponse, Request
from car_core.models.settings import get_output_limit
from car_core.rollout.plan import ObservationSource
from car_core.runtime.session import Session
from car_core.trace import Message, Usage

_SEED_RANGE = 2**31 - 1
_SEED_STRIDE = 1_327_217_885  # spreads one rollout's per-call seeds over the range


class ModelCaller:
    """Derives each call's seed and cache key from its index in the rollout.

    Both are deterministic, so a rerun of an interrupted rollout reuses its cached responses.
    """

    def __init__(
        self,
        session: Session,
        seed: int,
        cache_key: str | None,
        owner: str,
        source_counts: Counter[ObservationSource],
    ) -> None:
        self._session, self._seed, self._cache_key, self._owner = session, seed, cache_key, owner
        self._source_counts = source_counts
        self._observation_checksum: int | None = None
        self.call_count = 0
        self.usage = Usage()
        self.dropped_settings: set[str] = set()

    async def call_model(self, model: AnyModel, request: Request) -> ModelResponse:
        request.seed = (self._seed + self.call_count * _SEED_STRIDE) % _SEED_RANGE
        response = await self._session.generate_response(
            model, request, self._build_cache_key(), self._owner
        )
        self.call_count += 1
        if response.usage.input_tokens or response.usage.output_tokens or response.usage.cost:
            self.usage += response.usage
        self.dropped_settings.update(response.dropped_settings)
        if response.ending != "complete":
            _check_incomplete_response(model, request, response)
        return response

    def record_observations(self, messages: Sequence[Message]) -> None:
        """Update the CRC-32 of the rollout's observations, which are joined by NUL."""
        if self._cache_key is None:
            return
        for message in messages:
            checksum = self._observation_checksum
            text = message["content"] if checksum is None else f"\0{message['content']}"
            self._observation_checksum = crc32(text.encode(errors="replace"), checksum or 0)

    def _build_cache_key(self) -> str | None:
        if self._cache_key is None:
            return None
        key = f"{self._cache_key}/{self.call_count}"
        if not self._source_counts.keys().isdisjoint(("live tool", "scripted user", "computed")):
            # These observations can differ in a rerun or between releases, so the key covers them.
            return f"{key}-{self._observation_checksum or 0:x}"
        return key


def _check_incomplete_response(model: AnyModel, request: Request, response: ModelResponse) -> None:
    """Raise InfrastructureError unless the agent itself is why `response` is incomplete.

    That is so for a malformed tool call, and for a reply cut by the agent's own output limit.
    """
    if response.ending == "filtered":
        raise InfrastructureError(
            "The provider's content filter withheld a reply. Try another model."
        )
    if response.ending == "unknown":
        raise InfrastructureError(
            "A reply ended with an unknown finish reason, so it may be incomplete. "
            "Check the server."
        )
    if response.ending == "malformed":
        return
    has_limit = isinstance(model, Model) and get_output_limit(model, request) is not None
    if response.is_empty or not has_limit:
        raise InfrastructureError(
            "A reply ran out of tokens. Raise `max_tokens` or the context window."
        )
