"""Describe the data that a replay needs and a run's log lacks."""

from car_core.trace import Trace, to_json

_BYTES_PER_TOKEN = 4
_FRAMING_TOKENS = 500
"""Providers add role markers and tool-use instructions of their own, up to about this size."""


def missing_prompt_share(trace: Trace) -> float | None:
    """Estimate the fraction of step 0's prompt that is missing from the log of `trace`.

    Compares the provider's token count with the logged text and schemas, at four bytes per token.
    Returns None if no token count was recorded.
    """
    if not trace.first_prompt_tokens or trace.first_prompt_tokens < 0:
        return None
    logged_bytes = len(
        to_json([trace.opening_context, [] if trace.tools_inferred else trace.tools])
    )
    return max(
        0.0, 1 - (logged_bytes / _BYTES_PER_TOKEN + _FRAMING_TOKENS) / trace.first_prompt_tokens
    )


def describe_missing_data(trace: Trace) -> list[str]:
    if not trace.steps:
        return ["This run has no model turn, so there is nothing to replay."]
    notes = []
    share = missing_prompt_share(trace)
    if share is not None and share > 0.5:
        notes.append(
            f"About {min(share, 0.99):.0%} of the first prompt is not in the log: the provider "
            f"counted {trace.first_prompt_tokens:,} tokens. Supply the system prompt and the tool "
            "schemas before trusting a replay."
        )
    elif trace.system_prompt is None:
        notes.append("The log holds no system prompt.")
    if not trace.request:
        notes.append("The log holds no opening request from the user.")
    if trace.tools_inferred:
        notes.append(
            "The log holds no tool schemas. They were inferred from the calls in the file, so "
            "they lack descriptions and any tool that was never called."
        )
    if missing_result_count := sum(call.result is None for call in trace.calls):
        subject = (
            "1 tool call has"
            if missing_result_count == 1
            else f"{missing_result_count} tool calls have"
        )
        notes.append(f"{subject} no recorded result.")
    if trace.model is None:
        notes.append("The log does not name the model.")
    if trace.passed is None:
        notes.append("The log does not say whether the run passed.")
    return notes
