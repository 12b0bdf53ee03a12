"""Infer default harness settings from a recorded run."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from car_core.errors import InputError
from car_core.harness import Rule
from car_core.harness_file.schema import HarnessFile, ModelTable, OutcomeTable, ToolTable
from car_core.models import Model
from car_core.models.providers import PROVIDERS
from car_core.trace import ToolKind, Trace

_OPENAI_MODEL_PREFIXES = ("gpt-", "ft:gpt-", "chatgpt-", "o1", "o3", "o4")
_OPENAI_VERSION = re.compile(r"gpt-(\d+)(?:\.(\d+))?(?:$|-)")
_MIN_RESPONSES_VERSION = (5, 4)
"""From this GPT version on, Chat Completions takes tools only with no reasoning, if at all."""
_TRANSFER_TOOL = "transfer_to_human_agents"


@dataclass(frozen=True)
class LoggedTool:
    name: str
    guessed_kind: ToolKind
    call_count: int
    ends_run: bool


def propose_harness_file(trace: Trace) -> HarnessFile:
    """Return a draft harness file. It has no URL and no code: a trace must not choose either."""
    file = HarnessFile(policy=ModelTable(model=infer_recorded_model(trace)))
    if rules := build_reference_rules(trace):
        file.outcome = OutcomeTable(rules=rules)
    if trace.format == "tau2_bench":
        # That benchmark scores the database, which a transfer does not modify.
        file.tools[_TRANSFER_TOOL] = ToolTable(kind="neutral")
    return file


def infer_recorded_model(trace: Trace) -> str | None:
    """Return the recorded model as `provider:name`, or None if the provider is unknown."""
    name, provider = trace.model or "", trace.metadata.get("provider")
    with suppress(InputError):
        return Model(name).model
    if name and isinstance(provider, str) and provider in PROVIDERS:
        return f"{provider}:{name}"
    if name.startswith(("ollama/", "ollama_chat/")) and (unprefixed_name := name.partition("/")[2]):
        return f"ollama:{unprefixed_name}"
    if name.startswith("azure/") and (deployment := name.partition("/")[2]):
        return f"azure{_get_route_suffix(trace, deployment)}:{deployment}"
    if (unprefixed_name := name.removeprefix("openai/")).startswith(_OPENAI_MODEL_PREFIXES):
        return f"openai{_get_route_suffix(trace, unprefixed_name)}:{unprefixed_name}"
    if (unprefixed_name := name.removeprefix("anthropic/")).startswith("claude-"):
        return f"anthropic:{unprefixed_name.replace('.', '-')}"  # gateways write 4.5 for 4-5
    if match := re.fullmatch(r"(?:(?:gemini|google|models|vertex_ai)/)?(gemini-.+)", name):
        return f"gemini:{match[1]}"
    return None


def _get_route_suffix(trace: Trace, name: str) -> str:
    """Return "-responses" if the run used the Responses API, or the model `name` needs it."""
    match = _OPENAI_VERSION.match(name)
    is_recent = match and (int(match[1]), int(match[2] or 0)) >= _MIN_RESPONSES_VERSION
    is_recent = is_recent and not name.startswith("gpt-35")  # Azure's name for GPT-3.5
    has_reasoning = trace.settings.get("reasoning_effort") != "none"
    needs_responses = (is_recent and has_reasoning and trace.tools) or re.search(
        r"-(codex|pro)\b", name
    )
    return "-responses" if needs_responses or trace.format in ("openai_responses", "codex") else ""


def build_reference_rules(trace: Trace) -> list[Rule]:
    """Return the parts of the tau-bench and tau2-bench reward that can be checked from a log."""
    if trace.reference_actions is None:
        return []
    return [
        Rule(writes_equal="reference", label="wrong writes"),
        Rule(says_required_phrases=True, label="left something unsaid"),
    ]


def propose_initial_rule(trace: Trace) -> Rule:
    """Return a default rule for the editor: the run's last write must not be called."""
    writes = [call for call in trace.calls if trace.get_call_kind(call) in ("write", "unknown")]
    if candidate_calls := writes or trace.calls:
        return Rule(not_called=candidate_calls[-1].name)
    return Rule(answer_contains="")


def list_logged_tools(runs: Sequence[Trace]) -> list[LoggedTool]:
    """Return the tools that `runs` declare or call, in descending order of call count."""
    call_counts = Counter(call.name for run in runs for call in run.calls)
    runs_by_tool = {call.name: run for run in runs for call in run.calls}
    runs_by_tool |= {
        tool["function"]["name"]: run for run in runs for tool in run.tools if "function" in tool
    }
    ending_tools = {name for run in runs for name in run.ending_tools}
    names = dict.fromkeys([*(name for name, _ in call_counts.most_common()), *runs_by_tool])
    return [
        LoggedTool(
            name, runs_by_tool[name].get_tool_kind(name), call_counts[name], name in ending_tools
        )
        for name in names
    ]
