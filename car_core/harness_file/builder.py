"""Build a `Harness` from a parsed harness file."""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from car_core.errors import InputError
from car_core.harness import Harness, Judge, Rules, SimulatedUser, Tool
from car_core.harness.mcp import McpServer
from car_core.harness_file.code import CodeLoader
from car_core.harness_file.editing import MODEL_SETTINGS
from car_core.harness_file.legacy_version import hash_directory
from car_core.harness_file.marking import OneTurnRules
from car_core.harness_file.schema import HarnessFile, McpTable, ModelTable, ToolTable, UserTable
from car_core.harness_file.serialization import read_harness_file
from car_core.models import AnyModel, Model
from car_core.trace import compute_hash


def load_harness(path: str | os.PathLike[str]) -> Harness:
    """Load a harness from a TOML file, or from a `FILE.py:NAME` reference to a `Harness`."""
    if ".py:" in str(path):
        loader = CodeLoader(Path.cwd())
        harness = loader.load(str(path))
        if not isinstance(harness, Harness):
            raise InputError(f"{path} is not a Harness. Name one, or give a TOML file.")
        for function in harness.list_functions():
            loader.assign_entry_file(function)
        version, legacy_version = (
            compute_hash(code_version, str(path).rpartition(":")[2], harness.version)
            for code_version in (loader.version, loader.legacy_version)
        )
        return replace(harness, version=version, legacy_versions={version: legacy_version})
    file = Path(path)
    spec = read_harness_file(file)
    try:
        return build_harness(spec, file.parent, file.stem)
    except InputError as error:
        raise InputError(f"{file.name}: {error}") from error.__cause__


def build_harness(file: HarnessFile, directory: Path, name: str | None = None) -> Harness:
    """Build the harness that `file` describes. Relative paths resolve against `directory`."""
    loader = CodeLoader(directory)
    policy = _build_model(file.policy, loader, None)
    if policy is None:
        raise InputError(
            '[policy] needs a `model`, such as "ollama:qwen3", or a `python` function.'
        )
    servers = {
        name: _build_mcp_server(name, t, directory, file.revision) for name, t in file.mcp.items()
    }
    tools = {tool: _build_tool(tool, table, loader, servers) for tool, table in file.tools.items()}
    simulator: AnyModel | Literal[False] | None = False
    if file.simulator is not False:
        simulator = _build_model(file.simulator or ModelTable(), loader, policy)
    environment = loader.load_function(file.environment) if file.environment else None
    user, outcome = _build_user(file.user, loader, policy), _build_outcome(file, loader, policy)
    legacy_versions = {
        server.revision: compute_hash(
            file.revision, server.cwd and hash_directory(Path(server.cwd))
        )
        for server in servers.values()
        if server.revision
    }
    version = None
    if loader.version:
        references = _collect_code_references(file)
        version = compute_hash(loader.version, references)
        legacy_versions[version] = compute_hash(loader.legacy_version, file.revision, references)
    return Harness(
        policy,
        tools,
        outcome,
        environment,
        simulator,
        user,
        system_prompt=file.system_prompt,
        max_steps=file.max_steps,
        turns=file.turns,
        pass_score=file.outcome.pass_score if file.outcome else Harness.pass_score,
        concurrency=file.concurrency,
        evidence=file.evidence,
        name=file.name or name,
        scripted=file.scripted,
        version=version,
        revision=file.revision,
        accept=file.accept,
        legacy_versions=legacy_versions,
    )


def _collect_code_references(value: object) -> list[str]:
    """Return the Python references in `value`.

    They are part of the harness version, because two closures can have the same `__qualname__`.
    """
    if isinstance(value, HarnessFile):
        outcome_references = (
            [value.outcome.python] if value.outcome and value.outcome.python else []
        )
        judge = value.outcome.judge if value.outcome else None
        outcome_references += [judge.python] if judge and judge.python else []
        behaviour_references = _collect_code_references(value.model_dump(exclude={"outcome"}))
        return [str(value.environment), *behaviour_references, *outcome_references]
    if isinstance(value, dict):
        return [
            str(value.get("python")),
            *(
                n
                for k, v in value.items()
                if not (k == "prices" and "base_url" in value)
                for n in _collect_code_references(v)
            ),
        ]
    return []


def _build_model(table: ModelTable, loader: CodeLoader, policy: AnyModel | None) -> AnyModel | None:
    """Return the model or function that `table` configures, or None if it configures neither.

    A table with settings but no `model` inherits the model of `policy`. A table with the same
    provider and no `base_url` inherits its endpoint.
    """
    if table.model and table.python:
        raise InputError("A table has both `model` and `python`. Keep one.")
    if table.python:
        return loader.load_function(table.python)
    settings = table.model_dump(include=MODEL_SETTINGS, exclude_none=True)
    model = table.model or (policy.model if isinstance(policy, Model) and settings else None)
    if model is None:
        return None
    configured_model = Model(model, **settings)
    if (
        isinstance(policy, Model)
        and configured_model.provider == policy.provider
        and not configured_model.base_url
    ):
        return configured_model.with_defaults(
            base_url=policy.base_url,
            api_key_env=policy.api_key_env,
            headers=policy.headers,
            header_env=policy.header_env,
            prices=policy.with_name(model).prices,
        )
    return configured_model


def _build_mcp_server(
    name: str, table: McpTable, directory: Path, revision: str | None
) -> McpServer:
    cwd = (directory / (table.cwd or "")).resolve() if table.command else None
    if cwd and not cwd.is_dir():
        raise InputError(f"There is no folder {cwd}. Correct `cwd` in [mcp.{name}].")
    return McpServer(
        name,
        tuple(table.command),
        table.url,
        tuple(table.env),
        str(cwd) if cwd else None,
        table.api_key_env,
        table.timeout,
        compute_hash(revision, cwd and str(cwd)),
        isolated=table.isolated,
    )


def _build_tool(
    name: str, table: ToolTable, loader: CodeLoader, servers: dict[str, McpServer]
) -> Tool:
    if table.python and table.mcp:
        raise InputError(f"[tools.{name}] has both `python` and `mcp`. Keep one.")
    function = loader.load_function(table.python) if table.python else None
    if table.mcp:
        server, _, remote_name = table.mcp.partition(":")
        if server not in servers:
            raise InputError(f"[tools.{name}] names the server {server}. Add [mcp.{server}].")
        function = servers[server].get_tool(remote_name or name)
    return Tool(function, **table.model_dump(exclude={"python", "mcp"}))


def _build_user(
    table: UserTable | None, loader: CodeLoader, policy: AnyModel
) -> SimulatedUser | Callable[..., Any] | Literal["recorded", "none"] | None:
    if table is None or table.source != "simulated":
        return table and table.source  # type: ignore[return-value]
    model = _build_model(table, loader, policy)
    return model if callable(model) else SimulatedUser(model, table.brief)


def _build_outcome(
    file: HarnessFile, loader: CodeLoader, policy: AnyModel
) -> Callable[..., Any] | Judge | None:
    table = file.outcome
    evidence_rules: Sequence[Any] = ()
    if file.evidence:
        from car_core.evidence import parse_rules

        evidence_rules = parse_rules(file.evidence)
    if table is None:
        return None
    if sum(map(bool, (table.rules, table.python, table.judge, table.evidence))) != 1:
        raise InputError(
            "[outcome] needs exactly one of `rules`, `python`, `judge` and `evidence`."
        )
    if table.evidence:
        from car_core.evidence import EvidenceOutcome

        return EvidenceOutcome(evidence_rules, {n: t.kind for n, t in file.tools.items() if t.kind})
    if table.python:
        return loader.load_function(table.python)
    if table.judge is None:
        return (OneTurnRules if file.turns == 1 else Rules)(table.rules, table.passed_label)
    model = _build_model(table.judge, loader, policy) or policy
    question, labels = table.judge.question, table.judge.labels
    judge = Judge(model, question, is_policy_model=model is policy)
    return replace(judge, labels=labels) if labels else judge
