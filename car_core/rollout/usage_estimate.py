"""Estimate the tokens of a typical model call, from the sizes of the recorded steps."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from car_core.harness.simulation import build_user_prompt
from car_core.models.prompt_cache import BYTES_PER_TOKEN, MIN_CACHED_TOKENS
from car_core.rollout.context import ReplayContext
from car_core.trace import Message, Step, Usage, to_json

_MAX_SAMPLED_STEPS = 16
_SENT_FIELDS = ("role", "content", "tool_calls")


class TypicalCall(NamedTuple):
    usage: Usage
    cache_write_tokens: int = 0


def estimate_policy_call(
    context: ReplayContext, steps: Sequence[Step], call_count: float, shares_prefix: bool
) -> TypicalCall:
    """Return the mean of `call_count` calls that sample `steps`.

    With `shares_prefix`, the prompt of the first step is written to the provider's cache once.
    Each later call writes the step before it, and reads the rest.
    """
    trace, tool_tokens = context.trace, len(to_json(context.tools)) // BYTES_PER_TOKEN
    sampled_steps = _sample_steps(steps)
    input_tokens = tool_tokens + round(
        fmean(_count_tokens(trace.get_request(step.index).messages) for step in sampled_steps)
    )
    output_tokens = _count_tokens([step.message for step in steps]) // len(steps)
    if not shares_prefix or input_tokens < MIN_CACHED_TOKENS:
        return TypicalCall(Usage(input_tokens, output_tokens))
    prefix_tokens = tool_tokens + _count_tokens(trace.get_request(steps[0].index).messages)
    added_tokens = _count_tokens(trace.messages[steps[0].start : steps[-1].start])
    written_tokens = min(
        input_tokens, round(added_tokens / len(steps) + prefix_tokens / max(1, call_count))
    )
    usage = Usage(input_tokens, output_tokens, cached_tokens=input_tokens - written_tokens)
    return TypicalCall(usage, written_tokens)


def estimate_user_call(context: ReplayContext, steps: Sequence[Step]) -> TypicalCall:
    """Return the mean call of the user simulator, whose prompt is new each time."""
    answered_steps = _sample_steps([step for step in steps if step.replies] or steps)
    prompts = (
        build_user_prompt(
            context.trace.messages[: s.start + 1], context.user_brief, context.user_turns
        )
        for s in answered_steps
    )
    output_tokens = fmean(_count_tokens(step.replies) for step in answered_steps)
    return TypicalCall(Usage(round(fmean(map(_count_tokens, prompts))), round(output_tokens)))


def _sample_steps(steps: Sequence[Step]) -> list[Step]:
    """Return the middle step of each of up to `_MAX_SAMPLED_STEPS` equal ranges."""
    count = min(len(steps), _MAX_SAMPLED_STEPS)
    return [steps[(2 * index + 1) * len(steps) // (2 * count)] for index in range(count)]


def _count_tokens(messages: Sequence[Message]) -> int:
    sent_messages = [{key: m[key] for key in _SENT_FIELDS if key in m} for m in messages]
    return len(to_json(sent_messages)) // BYTES_PER_TOKEN
