"""Who replies to an agent turn that has no tool call: the recording, or else a `User`."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from car_core.errors import InputError
from car_core.harness import SimulatedUser
from car_core.harness.simulation import build_user_prompt
from car_core.models import InfrastructureError, Request
from car_core.models.functions import to_infrastructure_error
from car_core.rollout.context import ReplayContext
from car_core.rollout.model_caller import ModelCaller
from car_core.rollout.plan import ObservationSource
from car_core.runtime.session import Session
from car_core.trace import Message, Step
from car_core.trace.history_cache import copy_messages

type UserReply = Sequence[Message] | None
"""None ends the run. An empty sequence lets the agent take another turn."""


@dataclass(slots=True)
class UserRequest:
    history: Sequence[Message]
    recorded_reply: UserReply
    """What followed the corresponding text-only turn of the recording."""
    agent_continues: bool
    """At this step index the recording has consecutive agent turns, as in a multi-agent log."""


class User(Protocol):
    label: ObservationSource | None = None
    """The key under which `Rollout.sources` counts its replies."""

    async def get_reply(self, request: UserRequest) -> UserReply: ...


class AbsentUser(User):
    async def get_reply(self, request: UserRequest) -> UserReply:
        return None


class RecordedUser(User):
    """Repeats the recorded replies in order, whatever the agent says."""

    label = "recorded user turn"

    async def get_reply(self, request: UserRequest) -> UserReply:
        return () if request.agent_continues else request.recorded_reply or None


class FunctionUser(User):
    label = "scripted user"

    def __init__(self, function: Callable[..., object], session: Session) -> None:
        self._callback = session.get_callback(function)

    async def get_reply(self, request: UserRequest) -> UserReply:
        try:
            response = await self._callback(copy_messages(request.history))
        except Exception as error:
            function = self._callback.function
            raise to_infrastructure_error("user function", function, error) from error
        text = response.get("content") if isinstance(response, dict) else response
        return _build_reply(str(text)) if text else None


class ModelUser(User):
    label = "simulated user"

    def __init__(self, context: ReplayContext, model_caller: ModelCaller) -> None:
        self._context, self._model_caller = context, model_caller

    async def get_reply(self, request: UserRequest) -> UserReply:
        context = self._context
        if request.agent_continues:
            return ()
        if context.user_simulator is None:
            raise InputError("The simulated user has no model. Name one in the harness.")
        is_configured = isinstance(context.harness.user, SimulatedUser)
        if request.recorded_reply is None and context.user_brief is None and not is_configured:
            return None  # with no brief, the simulator has no goal beyond the recorded turns
        prompt = build_user_prompt(request.history, context.user_brief, context.user_turns)
        response = await self._model_caller.call_model(context.user_simulator, Request(prompt))
        if not (text := response.text.strip()):
            raise InfrastructureError("The simulated user said nothing. Give it a stronger model.")
        return _build_reply(text)


def create_user(context: ReplayContext, session: Session, model_caller: ModelCaller) -> User:
    setting = context.harness.user
    if setting == "none":
        return AbsentUser()
    if callable(setting):
        return FunctionUser(setting, session)
    if isinstance(setting, SimulatedUser) or context.user_simulator is not None:
        return ModelUser(context, model_caller)
    return RecordedUser()


class Dialogue:
    """Provides the user replies of one rollout.

    The recorded replies are used until the agent's text first differs from the recording, and after
    a forced step. Otherwise `user` replies.
    """

    def __init__(
        self,
        context: ReplayContext,
        start_step: int,
        user: User,
        source_counts: Counter[ObservationSource],
    ) -> None:
        self._context, self._user, self._source_counts = context, user, source_counts
        self._recorded_turns = context.iter_text_only_steps(start_step)
        self._has_diverged = False

    async def resolve_reply(
        self, step_index: int, history: Sequence[Message], *, is_recorded: bool, resample: bool
    ) -> UserReply:
        """Return the reply to `history[-1]`. `resample` prefers the simulator to the recording."""
        context = self._context
        recorded_step = next(self._recorded_turns, None)
        if recorded_step is None or recorded_step.text != (history[-1].get("content") or ""):
            self._has_diverged = True
        recorded_reply = self._get_recorded_reply(
            context.steps[step_index] if is_recorded else recorded_step
        )
        skip_recording = isinstance(self._user, AbsentUser) or (resample and context.user_simulator)
        if (is_recorded or not self._has_diverged) and not skip_recording:
            return recorded_reply
        request = UserRequest(history, recorded_reply, self._is_followed_by_agent(step_index))
        reply = await self._user.get_reply(request)
        if reply and self._user.label:
            self._source_counts[self._user.label] += 1
        return reply

    def override_reply(self, text: str) -> UserReply:
        next(self._recorded_turns, None)
        self._has_diverged = True
        return _build_reply(text)

    def _get_recorded_reply(self, step: Step | None) -> UserReply:
        if step is None or (not step.replies and step is self._context.steps[-1]):
            return None
        return step.replies

    def _is_followed_by_agent(self, step_index: int) -> bool:
        steps = self._context.steps
        if step_index in self._context.switch_steps:
            return False  # `AgentTracker` decides that by the agent, not by the index
        return step_index + 1 < len(steps) and steps[step_index].end == steps[step_index].start + 1


def _build_reply(text: str) -> list[Message]:
    return [{"role": "user", "content": text}]
