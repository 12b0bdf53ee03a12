"""The pydantic schema of a harness file."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from car_core.harness import Rule
from car_core.harness.model import AcceptableDeparture
from car_core.trace import ToolKind

VERSION = 1

EnvVarName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
"""The name of an environment variable."""


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class ModelTable(Table):
    """A model on a server (`model`), or a function (`python`)."""

    model: str | None = None
    python: str | None = None
    base_url: str | None = None
    api_key_env: EnvVarName | None = None
    temperature: float | None = Field(default=None, ge=0, le=5)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    context_window: int | None = Field(default=None, ge=1)
    timeout: float | None = Field(default=None, gt=0, le=86_400)
    extra: dict[str, Any] | None = None
    prices: dict[str, float] | None = None
    headers: dict[str, str] | None = None
    header_env: dict[str, EnvVarName] | None = None


class McpTable(Table):
    command: list[str] = []
    url: str | None = None
    env: list[EnvVarName] = []
    cwd: str | None = None
    api_key_env: EnvVarName | None = None
    timeout: float = Field(default=60, gt=0, le=86_400)
    isolated: bool = False


class ToolTable(Table):
    python: str | None = None
    mcp: str | None = None
    """`SERVER`, or `SERVER:TOOL` where the server knows the tool by another name."""
    result: str | None = None
    kind: ToolKind | None = None
    ends_run: bool | None = None
    simulate: bool = True
    description: str | None = None
    parameters: dict[str, Any] | None = None
    hidden: bool = False


class UserTable(ModelTable):
    source: Literal["simulated", "recorded", "none"] = "simulated"
    brief: str | None = None


class JudgeTable(ModelTable):
    question: str
    labels: dict[str, bool] | None = None


class OutcomeTable(Table):
    rules: list[Rule] = []
    passed_label: str | None = None
    python: str | None = None
    judge: JudgeTable | None = None
    evidence: bool = False
    pass_score: float = 0.5


class HarnessFile(Table):
    version: StrictInt = VERSION
    name: str | None = None
    system_prompt: str | None = None
    max_steps: int | None = None
    turns: int | None = None
    concurrency: int | None = Field(default=None, le=1024)
    scripted: bool = False
    environment: str | None = None
    revision: str | None = None
    """Change it to stop reusing stored rollouts, when a service or model has changed."""
    accept: list[AcceptableDeparture] = []
    policy: ModelTable
    tools: dict[str, ToolTable] = {}
    mcp: dict[str, McpTable] = {}
    simulator: ModelTable | Literal[False] | None = None
    user: UserTable | None = None
    outcome: OutcomeTable | None = None
    evidence: list[dict[str, Any]] = []
