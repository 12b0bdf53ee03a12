"""The web server's custom routes and security middleware."""

import asyncio
import ipaddress
import mimetypes
import secrets
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from pkgutil import walk_packages
from urllib.parse import urlsplit

import streamlit as st
from starlette.datastructures import MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection, Request
from starlette.responses import FileResponse, PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from car_core.demo import (
    LOOPBACK_HOSTS,
    build_demo_grants,
    check_address,
    is_demo,
    restrict_process,
)
from car_core.errors import InputError
from pages.shared.context import DEMO_SESSION_POOL, VISITOR_COOKIE

_CONTENT_SECURITY_POLICY = "; ".join(
    [
        "default-src 'self' data: blob:",
        "script-src 'self' 'unsafe-inline' 'unsafe-eval' blob:",
        "style-src 'self' 'unsafe-inline'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
)
_CLEANUP_INTERVAL_SECONDS = 60


async def serve_plotly_script(_: Request) -> FileResponse:
    script = files("plotly") / "package_data" / "plotly.min.js"
    return FileResponse(str(script), headers={"cache-control": "max-age=86400"})


class SecurityMiddleware:
    """ASGI middleware that rejects cross-origin requests and sets a same-origin
    Content-Security-Policy.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._handle_lifespan(scope, receive, send)
            return
        request = HTTPConnection(scope)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                _add_headers(request, MutableHeaders(scope=message))
            await send(message)

        if (rejection_reason := _get_rejection_reason(request)) is None:
            await self.app(scope, receive, send_with_headers)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close", "code": 1008})
        else:
            await PlainTextResponse(rejection_reason, 403)(scope, receive, send)

    async def _handle_lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Validate the bind address, since `streamlit run` accepts any, and run the sandbox."""
        try:
            check_address(st.get_option("server.address") or "0.0.0.0", is_demo())
        except InputError as error:
            await receive()
            await send({"type": "lifespan.startup.failed", "message": str(error)})
            return

        sandbox = ExitStack()

        async def send_after_cleanup(message: Message) -> None:
            if message["type"].startswith("lifespan.shutdown"):
                sandbox.close()  # exit handlers do not run after SIGTERM
            await send(message)

        if is_demo():
            sandbox.enter_context(_enter_demo_sandbox())
        cleanup_task = asyncio.create_task(_run_session_cleanup())
        try:
            await self.app(scope, receive, send_after_cleanup)
        finally:
            cleanup_task.cancel()


def _preload_modules() -> None:
    """Import before any visitor's thread does.

    Two threads that import a package and its submodule at once can deadlock, and Plotly fails if
    pandas is only partly imported.
    """
    import_module("pandas")
    for name in ("car_core", "pages.views"):
        for module in walk_packages(import_module(name).__path__, f"{name}."):
            if module.ispkg:
                import_module(module.name)


@contextmanager
def _enter_demo_sandbox() -> Iterator[None]:
    """Restrict all threads but this one to the samples and a private temporary directory."""
    _preload_modules()
    mimetypes.init()  # reads system files
    with tempfile.TemporaryDirectory(prefix="car-workbench-", ignore_cleanup_errors=True) as path:
        previous_directory, tempfile.tempdir = tempfile.tempdir, path
        try:
            with restrict_process(build_demo_grants(Path(path), threading.current_thread())):
                yield
        finally:
            DEMO_SESSION_POOL.close()
            tempfile.tempdir = previous_directory


async def _run_session_cleanup() -> None:
    while is_demo():
        await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)
        await asyncio.to_thread(DEMO_SESSION_POOL.remove_idle_sessions)


def _add_headers(request: HTTPConnection, headers: MutableHeaders) -> None:
    headers.append("content-security-policy", _CONTENT_SECURITY_POLICY)
    headers["referrer-policy"] = "same-origin"
    is_page = "text/html" in request.headers.get("accept", "")
    if is_demo() and is_page and VISITOR_COOKIE not in request.cookies:
        cookie = f"{VISITOR_COOKIE}={secrets.token_urlsafe()}; Path=/; HttpOnly; SameSite=Lax"
        headers.append("set-cookie", cookie)


def _get_rejection_reason(request: HTTPConnection) -> str | None:
    host, origin = request.headers.get("host", ""), request.headers.get("origin")
    try:
        hostname = urlsplit(f"//{host}").hostname or ""
        is_allowed = _is_allowed_host(hostname) and (
            origin is None or urlsplit(origin).netloc == host
        )
    except ValueError:
        is_allowed = False
    if not is_allowed:
        return "This app answers only its own pages. Open the address that it printed."
    if is_demo() and request.scope.get("method", "GET") not in ("GET", "HEAD"):
        return "The demo takes no uploads. Install the workbench to load your own runs."
    return None


def _is_allowed_host(hostname: str) -> bool:
    """Return True if `hostname` identifies this server.

    This prevents DNS rebinding: another site can resolve its domain to this machine, but cannot use
    a bare IP address as its host.
    """
    address = st.get_option("server.address")
    if hostname in LOOPBACK_HOSTS or address in LOOPBACK_HOSTS or not is_demo():
        return hostname in LOOPBACK_HOSTS
    machine_name = socket.gethostname().lower()
    allowed_names = (
        address,
        st.get_option("browser.serverAddress"),
        machine_name,
        f"{machine_name}.local",
    )
    return hostname in allowed_names or bool(ipaddress.ip_address(hostname))


ROUTES = [Route("/vendor/plotly.min.js", serve_plotly_script)]
MIDDLEWARE = [Middleware(SecurityMiddleware)]
