"""A hash of the simulators' prompts, so that rewording one does not reuse old rollouts."""

from functools import cache

from car_core.harness import simulation
from car_core.trace import Message, Trace, compute_hash, make_assistant_message, make_tool_call

_FIRST_RELEASE_HASH = "afd2616ec26b9e3ed04f"


@cache
def get_prompt_revision() -> str | None:
    """Return None for the prompts of release 0.1, whose keys do not cover them."""
    history: list[Message] = [
        {"role": "user", "content": "request"},
        make_assistant_message(None, make_tool_call("tool", {}, "call")),
        {"role": "tool", "tool_call_id": "call", "content": "result " * 1000},
    ]
    [call] = Trace(history).steps[0].calls
    prompt_hash = compute_hash(
        simulation.build_tool_prompt(history, call, None, [call]),
        simulation.build_user_prompt(history, "brief", ["turn"]),
    )
    return None if prompt_hash == _FIRST_RELEASE_HASH else prompt_hash
