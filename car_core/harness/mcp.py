"""Tools that an MCP server runs. Each rollout has its own process or HTTP session."""

import asyncio
import os
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TextIO

from car_core.errors import InputError, ProviderError
from car_core.harness.live import ToolResult, run_tool
from car_core.models import InfrastructureError
from car_core.runtime.session import Session
from car_core.trace import ToolCall, ToolKind, as_text, compute_hash, truncate_text
from car_core.trace.secrets import mask_text
from car_core.trace.tool_kinds import classify_tool

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

type ToolDefinitions = dict[str, dict[str, Any]]
"""The entries of a server's `tools/list` response, by tool name."""


@dataclass(frozen=True)
class McpServer:
    name: str
    command: tuple[str, ...] = ()
    """The program and its arguments, for stdio."""
    url: str | None = None
    """For streamable HTTP."""
    env: tuple[str, ...] = ()
    """The environment variables to forward to the process, which inherits only a few others."""
    cwd: str | None = None
    api_key_env: str | None = None
    timeout: float = 60
    revision: str | None = None
    """Stored rollouts are reused only under the same revision."""
    isolated: bool = False
    """The server at `url` keeps separate state for each MCP session."""

    @property
    def has_state_per_connection(self) -> bool:
        return bool(self.command) or self.isolated

    def __post_init__(self) -> None:
        if bool(self.command) == bool(self.url):
            raise InputError(f"The MCP server {self.name} needs either a `command` or a `url`.")
        if self.url and not self.url.startswith(("http://", "https://")):
            raise InputError(f"The `url` of the MCP server {self.name} must begin with http(s)://.")

    @cached_property
    def definitions(self) -> ToolDefinitions:
        """Fetched once, over a connection that calls no tool.

        Empty if the server is unavailable: the first tool call then reports the cause.
        """
        with ThreadPoolExecutor(1) as executor:  # the calling thread may run an event loop
            try:
                return executor.submit(asyncio.run, _fetch_definitions(self)).result()
            except ProviderError:
                return {}

    def get_tool(self, name: str) -> McpTool:
        """Return the tool `name`, for use in `Harness.tools`. Other tools are never called."""
        return McpTool(self, name)


@dataclass(frozen=True)
class McpTool:
    server: McpServer
    name: str

    @property
    def fingerprint(self) -> str:
        server = self.server
        return compute_hash(server.command, server.url, server.cwd, server.revision, self.name)

    @property
    def declared_kind(self) -> ToolKind | None:
        """The kind according to the server's annotations, or None if they do not decide it."""
        annotations = self.server.definitions.get(self.name, {}).get("annotations", {})
        is_declared = "readOnlyHint" in annotations or annotations.get("destructiveHint")
        return classify_tool(self.name, annotations) if is_declared else None

    @property
    def schema(self) -> dict[str, Any]:
        """The server's `description` and `parameters` for this tool."""
        definition = self.server.definitions.get(self.name, {})
        keys = {"description": "description", "parameters": "inputSchema"}
        return {key: definition[mcp_key] for key, mcp_key in keys.items() if mcp_key in definition}

    async def __call__(self, client: Client, /, **arguments: Any) -> ToolResult:
        from mcp import MCPError
        from mcp.types import INVALID_PARAMS, REQUEST_TIMEOUT
        from pydantic import ValidationError

        try:
            result = await client.call_tool(self.name, arguments)
        except (MCPError, RuntimeError, ValidationError) as error:
            code = error.code if isinstance(error, MCPError) else None
            if code == INVALID_PARAMS:
                return ToolResult(f"Error: {error}", is_error=True)
            advice = "Raise its `timeout`." if code == REQUEST_TIMEOUT else "Check the server."
            raise InfrastructureError(
                f"The MCP server {self.server.name} did not answer {self.name} with a valid result "
                f"({truncate_text(mask_text(str(error)), 200)}). {advice}"
            ) from error
        return ToolResult(_extract_text(result), bool(result.is_error))


@dataclass(frozen=True)
class Connection:
    client: Client
    definitions: ToolDefinitions


class McpEnvironment:
    """One rollout's connection to `server`. It connects at the first call that needs a result."""

    has_ended = False

    def __init__(
        self,
        server: McpServer,
        tools: Mapping[str, McpTool],
        kinds: Mapping[str, ToolKind],
        session: Session,
    ) -> None:
        """`tools` and `kinds` are keyed by the names that the agent calls."""
        self._server, self._session = server, session
        self._tools, self._kinds = tools, kinds
        self._deferred_calls: list[ToolCall] = []
        self._connection: Connection | None = None
        self._exit_stack = AsyncExitStack()

    async def open(self) -> None:
        """Do nothing: a rollout that calls none of the tools does not start the server."""

    async def apply_call(self, call: ToolCall) -> None:
        if call.name in self._tools and self._server.has_state_per_connection:
            self._deferred_calls.append(call)

    async def execute_call(
        self, call: ToolCall, has_recorded_success: Callable[[], bool]
    ) -> ToolResult | None:
        if call.name not in self._tools:
            return None
        for deferred_call in self._deferred_calls:
            await self._send_call(deferred_call, lambda: False)
        self._deferred_calls.clear()
        return await self._send_call(call, has_recorded_success)

    async def aclose(self) -> None:
        await self._exit_stack.aclose()

    async def _send_call(
        self, call: ToolCall, has_recorded_success: Callable[[], bool]
    ) -> ToolResult:
        if self._connection is None:
            self._connection = await _open_connection(self._server, self._exit_stack)
        self._check_tool(call.name, self._connection.definitions)
        function = partial(self._tools[call.name], self._connection.client)
        return await run_tool(self._session.create_callback(function), call, has_recorded_success)

    def _check_tool(self, name: str, definitions: ToolDefinitions) -> None:
        """Raise InputError if the tool does not exist, or could change another rollout's state."""
        server, remote_name = self._server, self._tools[name].name
        if remote_name not in definitions:
            raise InputError(
                f"The MCP server {server.name} has no tool {remote_name}. "
                f"Name one of: {truncate_text(', '.join(definitions), 300)}."
            )
        kind = self._kinds.get(name) or classify_tool(
            remote_name, definitions[remote_name].get("annotations")
        )
        if kind not in ("read", "neutral") and not server.has_state_per_connection:
            raise InputError(
                f"{name} may write, and all rollouts would share the state of the MCP server "
                f"{server.name}. Start the server with `command` instead of `url`, set "
                "`isolated = true` if it keeps separate state for each session, or set "
                f'`kind = "read"` if {name} changes nothing.'
            )


async def _open_connection(server: McpServer, exit_stack: AsyncExitStack) -> Connection:
    """Connect to `server`, which starts its process if it has a `command`.

    The SDK's context manager must be entered and exited in the same task, so a background task
    keeps it open until `exit_stack` closes.
    """
    connection_future: asyncio.Future[Connection] = asyncio.get_running_loop().create_future()
    close_requested = asyncio.Event()
    stderr_file = exit_stack.enter_context(
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace")  # noqa: SIM115
    )
    client = _create_client(server, stderr_file)

    async def run_connection() -> None:
        try:
            async with asyncio.timeout(server.timeout) as startup_timeout, client:
                connection_future.set_result(Connection(client, await _list_definitions(client)))
                startup_timeout.reschedule(None)
                await close_requested.wait()
        except Exception as error:  # after startup, the tool calls report the failure
            if not connection_future.done():
                connection_future.set_exception(
                    _create_connection_error(server, error, stderr_file)
                )

    async def close_connection() -> None:
        close_requested.set()
        if connection_future.cancelled():  # the rollout was cancelled during startup
            connection_task.cancel()
        await asyncio.wait([connection_task])

    connection_task = asyncio.create_task(run_connection())
    exit_stack.push_async_callback(close_connection)
    return await connection_future


def _create_client(server: McpServer, stderr_file: TextIO) -> Client:
    from mcp import Client, StdioServerParameters, stdio_client
    from mcp.client.oauth import BearerAuth

    if server.url:
        auth = (
            BearerAuth(_require_env_var(server, server.api_key_env)) if server.api_key_env else None
        )
        return Client(server.url, auth=auth, read_timeout_seconds=server.timeout)
    program, *arguments = server.command
    variables = {name: _require_env_var(server, name) for name in server.env}
    process = StdioServerParameters(command=program, args=arguments, env=variables, cwd=server.cwd)
    return Client(stdio_client(process, stderr_file), read_timeout_seconds=server.timeout)


def _require_env_var(server: McpServer, name: str) -> str:
    if not os.environ.get(name):
        raise ProviderError(f"The MCP server {server.name} needs {name}, which is not set. Set it.")
    return os.environ[name]


async def _list_definitions(client: Client) -> ToolDefinitions:
    page = await client.list_tools()
    tools = list(page.tools)
    while page.next_cursor is not None:
        page = await client.list_tools(cursor=page.next_cursor)
        tools += page.tools
    return {tool.name: tool.model_dump(by_alias=True, exclude_none=True) for tool in tools}


async def _fetch_definitions(server: McpServer) -> ToolDefinitions:
    async with AsyncExitStack() as exit_stack:
        return (await _open_connection(server, exit_stack)).definitions


def _create_connection_error(
    server: McpServer, error: BaseException, stderr_file: TextIO
) -> ProviderError:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    stderr_file.seek(0)
    last_log_line = stderr_file.read().strip().rpartition("\n")[2]
    cause = truncate_text(mask_text(last_log_line or str(error)) or "no answer in time", 200)
    verb, setting = ("reach", "url") if server.url else ("start", "command")
    return ProviderError(
        f"Cannot {verb} the MCP server {server.name} ({cause}). Check its `{setting}`."
    )


def _extract_text(result: CallToolResult) -> str:
    texts = [_format_block(getattr(block, "resource", block)) for block in result.content]
    has_text = any(block.type == "text" for block in result.content)
    if not has_text and result.structured_content is not None:
        texts.append(as_text(result.structured_content))
    return "\n".join(texts)


def _format_block(block: object) -> str:
    if (text := getattr(block, "text", None)) is not None:
        return str(text)
    kind = getattr(block, "type", "resource")
    return f"[{kind}: {uri}]" if (uri := getattr(block, "uri", None)) else f"[{kind}]"
