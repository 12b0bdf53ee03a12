"""The HTTP transport that every provider's requests go through."""

import json
import os
import urllib.request
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from ssl import SSLContext, create_default_context
from typing import Any

import aiohttp

from car_core.errors import InputError, ProviderError
from car_core.json_codec import from_json
from car_core.models.base import Model, ResponseLostError, ServerUnreachableError
from car_core.models.endpoints import (
    get_host,
    parse_base_url,
    resolve_api_key,
    resolve_secret_headers,
)
from car_core.models.errors import classify_http_error, create_unreachable_error

_CONNECT_TIMEOUT_SECONDS = 10


def build_bearer_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"}


class Transport:
    """Exchanges JSON with one model's endpoint, and converts failures to the engine's errors.

    It does not retry, and it follows no redirect, which could send the key to another host.
    """

    def __init__(
        self,
        model: Model,
        build_key_headers: Callable[[str], Mapping[str, str]] = build_bearer_headers,
        default_headers: Mapping[str, str] | None = None,
    ) -> None:
        self._model, self._url = model, parse_base_url(model)
        key, secret_headers = resolve_api_key(model), resolve_secret_headers(model)
        # A server may echo a credential without its scheme, such as "Bearer".
        self._secrets = [value.split()[-1] for value in (key, *secret_headers.values()) if value]
        if self._url.scheme not in ("http", "https"):
            raise InputError(f"The URL of {model.model} must start with http:// or https://.")
        headers = [
            {"Content-Type": "application/json", "Accept": "application/json"},
            default_headers or {},
            build_key_headers(key) if key else {},
            model.headers or {},
            secret_headers,
        ]
        self._headers = {name.lower(): value for part in headers for name, value in part.items()}

    async def send_json(self, method: str, path: str, body: bytes | None = None) -> dict[str, Any]:
        """Send the encoded JSON `body` to `path` under the base URL, and return the JSON reply."""
        model, name = self._model, self._model.model
        url = self._url._replace(path=self._url.path.rstrip("/") + path).geturl()
        try:
            async with self._http.request(
                method, url, data=body, allow_redirects=False
            ) as response:
                content = await response.read()
        except aiohttp.InvalidURL:
            raise InputError(
                f"The URL of {name} or of its proxy is malformed. Correct it."
            ) from None
        except aiohttp.ClientSSLError:
            raise ProviderError(
                f"The TLS handshake with {get_host(model)} failed. Check the URL, or set "
                "SSL_CERT_FILE to the certificate of a private authority."
            ) from None
        except aiohttp.ClientProxyConnectionError, aiohttp.ClientHttpProxyError:
            raise ServerUnreachableError(
                f"The proxy for {name} is down or refused the connection. Check HTTPS_PROXY, "
                "HTTP_PROXY and ALL_PROXY, or add the host to NO_PROXY."
            ) from None
        except aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError:
            raise create_unreachable_error(model, get_host(model)) from None
        except TimeoutError:
            raise ResponseLostError(
                f"The request to {name} timed out after {model.timeout:g} s. "
                "Check the server, or raise `timeout`."
            ) from None
        except aiohttp.ClientError, OSError:
            raise ResponseLostError(
                f"The request to {name} was cut off. Check the server."
            ) from None
        if 200 <= response.status < 300:
            try:
                payload = from_json(content)
            except json.JSONDecodeError:
                raise ResponseLostError(f"{name} did not answer in JSON. Check its URL.") from None
            if isinstance(payload, dict) and not payload.get("error"):
                return payload
        text = content.decode(errors="replace")
        raise classify_http_error(model, response.status, text, self._secrets, response.headers)

    async def aclose(self) -> None:
        if "_http" in vars(self):
            await self._http.close()

    @cached_property
    def _http(self) -> aiohttp.ClientSession:
        # `total` also covers the body, so keep-alive bytes cannot extend a request.
        timeout = aiohttp.ClientTimeout(self._model.timeout, sock_connect=_CONNECT_TIMEOUT_SECONDS)
        is_tls = self._url.scheme == "https"
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, ssl=_create_ssl_context() if is_tls else True),
            headers=self._headers,
            timeout=timeout,
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=self._get_proxy(),
        )

    def _get_proxy(self) -> str | None:
        """aiohttp's `trust_env` would repeat this per request, and also send .netrc passwords."""
        proxies = urllib.request.getproxies()
        proxy = proxies.get(self._url.scheme) or proxies.get("all")
        if not proxy or urllib.request.proxy_bypass(get_host(self._model)):
            return None
        if proxy.startswith("socks"):
            raise InputError(
                f"The proxy for {self._model.model} is a SOCKS proxy, which is not supported. "
                "Set HTTPS_PROXY to an HTTP proxy, or add the host to NO_PROXY."
            )
        return proxy if "://" in proxy else f"http://{proxy}"


@cache
def _create_ssl_context() -> SSLContext:
    """Trust the same certificates as the OpenAI SDK: the system's, or those of SSL_CERT_FILE."""
    import httpx2

    if not os.environ.get("SSL_CERT_FILE") and (bundle := os.environ.get("REQUESTS_CA_BUNDLE")):
        try:
            return create_default_context(cafile=bundle)
        except OSError:
            raise InputError(
                "REQUESTS_CA_BUNDLE is not a file of certificates. Correct it."
            ) from None
    return httpx2.create_ssl_context()
