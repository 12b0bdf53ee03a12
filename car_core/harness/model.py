"""The harness: the policy, tools, user and outcome that a replay needs besides the trace."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from car_core.errors import InputError
from car_core.harness.judge import Judge
from car_core.harness.mcp import McpTool
from car_core.harness.prompt_revision import get_prompt_revision
from car_core.harness.rules import Rules
from car_core.models import (
    AnyModel,
    Model,
    ModelLike,
    as_model,
    compute_fingerprint,
    get_model_name,
)
from car_core.models.providers import split_model_name
from car_core.trace import ToolKind, Trace, compute_hash
from car_core.trace.stored_names import get_stored_name

AcceptableDeparture = Literal[
    "tool_results", "missing_prompt", "request", "unknown_handoff", "unknown_trimming"
]
SAMPLING_SETTINGS = ("temperature", "top_p", "max_tokens")


@dataclass(frozen=True)
class Tool:
    function: Callable[..., Any] | None = None
    """Called with keyword arguments for every call of this tool in a rollout."""
    result: str | None = None
    """A fixed result, for calls that are not in the recording."""
    kind: ToolKind | None = None
    """Overrides the guess from the tool's name."""
    ends_run: bool | None = None
    simulate: bool = True
    """False makes a call with no other source inconclusive."""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    """A JSON schema that overrides the one in the trace."""
    hidden: bool = False
    """The agent is not offered this tool."""


@dataclass(frozen=True)
class SimulatedUser:
    model: ModelLike | None = None
    """Defaults to the policy's model."""
    brief: str | None = None
    """Defaults to `Trace.user_brief`."""


@dataclass(frozen=True)
class Harness:
    policy: ModelLike
    tools: Mapping[str, Callable[..., Any] | Tool] = field(default_factory=dict)
    outcome: Callable[..., Any] | Judge | None = None
    environment: Callable[..., Any] | None = None
    """A factory that creates a stateful environment for each rollout."""
    simulator: ModelLike | Literal[False] | None = None
    """Generates tool results that have no other source. Defaults to the policy's model."""
    user: SimulatedUser | Callable[..., Any] | Literal["recorded", "none"] | None = None
    system_prompt: str | None = None
    """Overrides the trace's system prompt."""
    max_steps: int | None = None
    """Defaults to twice the recording's step count, and at least ten steps more than it."""
    turns: int | None = None
    """End each rollout after this many sampled turns, leaving the last one unanswered."""
    pass_score: float = 0.5
    concurrency: int | None = None
    evidence: Sequence[Mapping[str, Any]] = ()
    name: str | None = None
    scripted: bool = False
    """The policy is a script, not a model. Results say so."""
    version: str | None = None
    """Identifies the functions across processes, so that their stored rollouts can be reused."""
    revision: str | None = None
    """Work that was stored under another revision is not reused."""
    accept: Sequence[AcceptableDeparture] = ()
    """The kinds of departure from the recording that are labelled instead of withholding a verdict.
    """
    legacy_versions: Mapping[str, str] = field(default_factory=dict, repr=False, compare=False)
    """Maps `version` and MCP revisions to the values that release 0.1 computed from the files."""

    def __post_init__(self) -> None:
        as_model(self.policy)
        if self.simulator:
            as_model(self.simulator)
        if not isinstance(self.tools or {}, Mapping):
            raise InputError('Give the tools by name, like {"look_up": look_up}.')
        for name, tool in (self.tools or {}).items():
            if not (isinstance(tool, Tool) or callable(tool)):
                raise InputError(f"The tool {name!r} must be a function or a Tool.")
        if not (self.outcome is None or isinstance(self.outcome, Judge) or callable(self.outcome)):
            raise InputError("The outcome must be a function of the run, Rules or a Judge.")
        if isinstance(self.user, str) and self.user not in ("recorded", "none"):
            raise InputError('The user must be a SimulatedUser, a function, "recorded" or "none".')
        for name in ("max_steps", "turns", "concurrency"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"`{name}` must be at least 1, got {count}.")
        if not set(self.accept) <= set(departure_kinds := get_args(AcceptableDeparture)):
            raise InputError(
                f"`accept` must list only {', '.join(departure_kinds)}, got {self.accept!r}."
            )
        if not 0 < self.pass_score <= 1:
            raise InputError(f"`pass_score` must be above 0 and at most 1, got {self.pass_score}.")

    @cached_property
    def tool_settings(self) -> dict[str, Tool]:
        tools = (self.tools or {}).items()
        return {name: tool if isinstance(tool, Tool) else Tool(tool) for name, tool in tools}

    @cached_property
    def explicit_kinds(self) -> dict[str, ToolKind]:
        return {name: tool.kind for name, tool in self.tool_settings.items() if tool.kind}

    @cached_property
    def kinds(self) -> dict[str, ToolKind]:
        """The kinds that are set explicitly or declared by an MCP server, by tool name."""
        declared_kinds = {
            name: kind
            for name, tool in self.tool_settings.items()
            if isinstance(tool.function, McpTool)
            and not tool.kind
            and (kind := tool.function.declared_kind)
        }
        return declared_kinds | self.explicit_kinds

    def get_tool_kind(self, name: str, trace: Trace | None = None) -> ToolKind:
        return (trace or Trace([])).get_tool_kind(name, self.kinds)

    @cached_property
    def scorer(self) -> Callable[..., Any] | Judge:
        """`outcome`, with the harness's tool kinds merged in if it is a `Rules`."""
        return self._build_scorer(self.kinds)

    def _build_scorer(self, kinds: Mapping[str, ToolKind]) -> Callable[..., Any] | Judge:
        if self.outcome is None:
            raise InputError(
                "The harness has no outcome, so a rollout cannot pass or fail. "
                "Add a rule, a function or a judge."
            )
        if isinstance(self.outcome, Rules):
            return replace(self.outcome, kinds={**kinds, **self.outcome.kinds})
        return self.outcome

    @property
    def title(self) -> str:
        return self.name or get_model_name(self.policy)

    def resolve_policy(self, trace: Trace) -> AnyModel:
        """Return the policy, with unset sampling settings taken from those that all steps share."""
        policy = as_model(self.policy)
        if not isinstance(policy, Model):
            return policy
        first, *others = (config.settings for config in trace.request_log.configs)
        numeric_settings = {
            key: value
            for key in SAMPLING_SETTINGS
            if isinstance(value := first.get(key), int | float)
            and all(settings.get(key) == value for settings in others)
        }
        return policy.with_defaults(**numeric_settings)

    def apply_system_prompt(self, trace: Trace) -> Trace:
        """Return `trace` with this harness's system prompt, if it sets one."""
        if self.system_prompt in (None, trace.system_prompt):
            return trace
        has_system_prompt = trace.system_prompt is not None
        conversation = trace.messages[1:] if has_system_prompt else trace.messages
        messages = [{"role": "system", "content": self.system_prompt}, *conversation]
        opening = trace.opening if has_system_prompt else trace.opening + 1
        return replace(trace, messages=messages, opening=opening)

    def list_functions(self) -> list[Callable[..., Any]]:
        holders = [self.user, self.outcome]
        models = [part.model for part in holders if isinstance(part, SimulatedUser | Judge)]
        tools = [tool.function for tool in self.tool_settings.values()]
        parts: list[Any] = [
            self.policy,
            self.environment,
            self.simulator,
            *holders,
            *models,
            *tools,
        ]
        return [part for part in parts if callable(part)]

    @property
    def behaviour_fingerprint(self) -> str:
        """A hash of the settings that affect sampling. It excludes the outcome."""
        return self.compute_behaviour_fingerprint()

    @property
    def outcome_fingerprint(self) -> str:
        return self.compute_outcome_fingerprint()

    @property
    def fingerprint(self) -> str:
        return compute_hash(
            self.behaviour_fingerprint, self.outcome_fingerprint, *sorted(self.accept)
        )

    @property
    def legacy_fingerprint(self) -> str:
        """The fingerprint that release 0.1 stored results under."""
        return compute_hash(
            self.compute_behaviour_fingerprint(legacy=True),
            self.compute_outcome_fingerprint(legacy=True),
        )

    def compute_behaviour_fingerprint(self, legacy: bool = False) -> str:
        # The order of the values here and in `_compute_fingerprint` is part of the stored format.
        values = (
            self.policy,
            self.environment,
            self.simulator,
            self.user,
            self.system_prompt,
            self.max_steps,
            self.turns,
        )
        can_simulate = self.simulator is not False or self.user not in ("recorded", "none")
        return compute_hash(
            [self._compute_fingerprint(value, legacy) for value in values],
            {name: self._compute_fingerprint(t, legacy) for name, t in self.tool_settings.items()},
            *self._list_revision(legacy),
            *filter(None, [can_simulate and get_prompt_revision()]),
        )

    def compute_outcome_fingerprint(self, legacy: bool = False) -> str:
        # Only explicit kinds count, so that computing a key starts no MCP server.
        scorer = self.outcome and self._build_scorer(self.explicit_kinds)
        outcome = scorer and self._compute_fingerprint(scorer, legacy)
        return compute_hash(outcome, self.pass_score, *self._list_revision(legacy))

    def _list_revision(self, legacy: bool) -> list[str]:
        return [] if legacy or self.revision is None else [self.revision]

    def _compute_fingerprint(self, part: object, legacy: bool) -> object:
        aliases = self.legacy_versions if legacy else {}
        if isinstance(part, McpTool) and (alias := aliases.get(part.server.revision or "")):
            part = replace(part, server=replace(part.server, revision=alias))
        if isinstance(part, Tool):
            values = (
                part.function,
                part.result,
                part.kind,
                part.ends_run,
                part.simulate,
                part.description,
                part.parameters,
                part.hidden,
            )
            return [self._compute_fingerprint(value, legacy) for value in values]
        if isinstance(part, SimulatedUser):
            return [self._compute_fingerprint(value, legacy) for value in (part.model, part.brief)]
        if isinstance(part, str) and split_model_name(part)[0]:
            part = Model(part)
        if callable(part) and self.version is not None and not hasattr(part, "fingerprint"):
            qualified_name = getattr(part, "__qualname__", type(part).__qualname__)
            identity = (
                aliases.get(self.version, self.version),
                get_stored_name(part) or qualified_name,
            )
            owner_fingerprint = getattr(getattr(part, "__self__", None), "fingerprint", None)
            if isinstance(owner_fingerprint, str) and not legacy:
                return *identity, owner_fingerprint
            return identity
        return (
            compute_fingerprint(part) if isinstance(part, Model | Judge) or callable(part) else part
        )


def strip_agent_settings(policy: Model) -> Model:
    """Return the model and endpoint of `policy`, for a simulator or judge that defaults to it."""
    return replace(policy, temperature=None, top_p=None, max_tokens=None, extra={})


def is_same_model(name: str, recorded_name: str | None) -> bool:
    """Compare model names without their case, provider, organization and `latest` tag."""
    return recorded_name is not None and _normalize_name(name) == _normalize_name(recorded_name)


def _normalize_name(model: str) -> str:
    return split_model_name(model.casefold().rpartition("/")[2].removesuffix(":latest"))[1]
