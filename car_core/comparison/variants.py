"""A variant of a harness, and how two configurations differ."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from car_core.errors import InputError
from car_core.harness import Harness, Tool, build_tool_schemas
from car_core.models import Model, as_model, get_model_name
from car_core.rollout import do_policy
from car_core.trace import Trace, as_text, truncate_text

STEP_LIMIT_FIELD = "step_limit"


@dataclass(frozen=True)
class Variant:
    """Changes to a harness. Omitted fields keep the harness's values."""

    name: str | None = None
    model: str | Model | None = None
    """A bare name keeps the harness's settings, and its server if the provider is the same."""
    temperature: float | None = None
    system_prompt: str | None = None
    add_to_prompt: str | None = None
    """A paragraph appended to each run's system prompt."""
    hide_tools: Sequence[str] = ()
    describe_tools: Mapping[str, str] = field(default_factory=dict)
    max_steps: int | None = None

    def __post_init__(self) -> None:
        if isinstance(self.hide_tools, str):
            raise InputError(f"`hide_tools` takes a list. Write [{self.hide_tools!r}].")
        object.__setattr__(self, "hide_tools", tuple(self.hide_tools))
        if self.temperature is not None and not 0 <= self.temperature <= 5:
            raise InputError(f"The temperature must be between 0 and 5, got {self.temperature}.")
        if not self.changes:
            raise InputError(
                "The variant changes nothing. Give it a model, a temperature, a system prompt, "
                "a change to the tools or a step limit."
            )

    @property
    def changes(self) -> list[str]:
        descriptions = [f"use {get_model_name(self.model)}"] if self.model else []
        if self.temperature is not None:
            descriptions.append(f"temperature {self.temperature}")
        if self.system_prompt is not None:
            descriptions.append("new system prompt")
        if self.add_to_prompt:
            descriptions.append(f"add “{truncate_text(self.add_to_prompt, 60)}”")
        descriptions += [f"no {tool}" for tool in self.hide_tools]
        descriptions += [f"reword {tool}" for tool in self.describe_tools]
        if self.max_steps is not None:
            descriptions.append(f"at most {self.max_steps} steps")
        return descriptions

    @property
    def title(self) -> str:
        return self.name or ", ".join(self.changes)

    def apply(self, harness: Harness, trace: Trace) -> Harness:
        """Return `harness` with these changes, for replaying `trace`."""
        policy = harness.policy
        if self.model or self.temperature is not None:
            settings = {} if self.temperature is None else {"temperature": self.temperature}
            intervention = do_policy(0, self.model, **settings)
            policy = intervention.plan_factory(trace, as_model(policy)).policy or policy
        prompt = harness.system_prompt if self.system_prompt is None else self.system_prompt
        if self.add_to_prompt:
            before = trace.system_prompt if prompt is None else prompt
            prompt = "\n\n".join(filter(None, [before, self.add_to_prompt]))
        return replace(
            harness,
            policy=policy,
            scripted=harness.scripted and self.model is None,
            system_prompt=prompt,
            tools=self._build_tool_settings(harness),
            max_steps=harness.max_steps if self.max_steps is None else self.max_steps,
            name=self.title,
        )

    def check(self, harness: Harness, runs: Sequence[Trace]) -> None:
        """Raise InputError for an unknown tool name, which would otherwise have no effect."""
        if referenced_tools := {*self.hide_tools, *self.describe_tools}:
            known_tools = {name for run in runs for name in list_tool_names(run, harness)}
            if unknown_tools := referenced_tools - known_tools:
                raise InputError(
                    f"The agent has no tool named {min(unknown_tools)}. "
                    f"Its tools: {', '.join(sorted(known_tools)) or 'none'}."
                )

    def _build_tool_settings(self, harness: Harness) -> dict[str, Tool]:
        tools = dict(harness.tool_settings)
        for name, text in self.describe_tools.items():
            tools[name] = replace(tools.get(name, Tool()), description=text)
        for name in self.hide_tools:
            tools[name] = replace(tools.get(name, Tool()), hidden=True)
        return tools


def as_storable_variant(configuration: object) -> Variant | None:
    """Return `configuration` if it is a `Variant` that can be serialized, else None."""
    if isinstance(configuration, Variant) and not callable(configuration.model):
        return configuration
    return None


def list_tool_names(trace: Trace, harness: Harness) -> list[str]:
    return [tool["function"]["name"] for tool in build_tool_schemas(trace, harness)]


def build_configured_opening(task: Trace, harness: Harness) -> Trace:
    """Return the opening of `task`, with the model, settings and tools of `harness`."""
    prepared, policy = harness.apply_system_prompt(task), harness.resolve_policy(task)
    settings = {key: getattr(policy, key, None) for key in ("temperature", "top_p", "max_tokens")}
    limit = {STEP_LIMIT_FIELD: harness.max_steps} if harness.max_steps else {}
    return replace(
        prepared,
        messages=prepared.opening_context,
        model=policy.name if isinstance(policy, Model) else get_model_name(policy),
        settings={key: value for key, value in settings.items() if value is not None},
        tools=build_tool_schemas(task, harness),
        metadata={k: v for k, v in task.metadata.items() if k != STEP_LIMIT_FIELD} | limit,
        passed=None,
        score=None,
        label=None,
        usage=None,
    )


@dataclass(frozen=True)
class ConfigurationChange:
    setting: str
    removed: Sequence[str]
    added: Sequence[str]


def compare_configurations(a: Trace, b: Trace) -> list[ConfigurationChange]:
    """Return the configuration differences of `a` and `b`, by prompt sentence and by tool."""
    with_tools = not (a.tools_inferred or b.tools_inferred)
    first, second = _extract_configuration(a, with_tools), _extract_configuration(b, with_tools)
    changes = []
    for setting in first | second:
        before, after = first.get(setting, []), second.get(setting, [])
        blocks = difflib.SequenceMatcher(None, before, after).get_opcodes()
        changed = [block for block in blocks if block[0] != "equal"]
        if changed:
            removed = [line for _, i, j, _, _ in changed for line in before[i:j]]
            added = [line for _, _, _, i, j in changed for line in after[i:j]]
            changes.append(ConfigurationChange(setting, removed, added))
    return changes


def _extract_configuration(run: Trace, with_tools: bool) -> dict[str, list[str]]:
    values = {"model": run.model, **run.settings, "step limit": run.metadata.get(STEP_LIMIT_FIELD)}
    lines_by_setting = {
        name: [as_text(value)] for name, value in values.items() if value is not None
    }
    sentences = re.split(r"(?<=[.!?])\s+|\n+", run.system_prompt or "")
    lines_by_setting["system prompt"] = [text.strip() for text in sentences if text.strip()]
    if with_tools:
        functions = [tool.get("function", {}) for tool in run.tools]
        lines_by_setting["tools"] = sorted(
            f"{f.get('name')}: {f.get('description', '')}" for f in functions
        )
        lines_by_setting["tools"] = [line.removesuffix(": ") for line in lines_by_setting["tools"]]
    return lines_by_setting
