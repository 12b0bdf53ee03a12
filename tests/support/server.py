"""A strict mock Chat Completions server on loopback, which can inject errors."""

import json
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

DROP_CONNECTION = object()
"""Return this from `respond` to close the connection without a response."""


@dataclass
class RawResponse:
    """An HTTP response that is sent unmodified."""

    status: int
    body: object = field(default_factory=dict)
    headers: dict = field(default_factory=dict)


def find_history_error(messages):
    """Return the reason a strict server would reject `messages`, or None."""
    pending_ids, seen_ids = [], set()
    for message in messages:
        if message["role"] == "tool":
            if message.get("tool_call_id") not in pending_ids:
                return "a result answers no call"
            pending_ids.remove(message["tool_call_id"])
        elif pending_ids:
            return "a call has no result"
        if not isinstance(message.get("content"), str | list) and not message.get("tool_calls"):
            return "a message has no content"
        for call in message.get("tool_calls", ()):
            if not 0 < len(call["id"]) <= 40 or call["id"] in seen_ids:
                return "a call id is repeated, empty or too long"
            if not isinstance(json.loads(call["function"]["arguments"]), dict):
                return "arguments are not an object"
            pending_ids.append(call["id"])
            seen_ids.add(call["id"])
    return "a call has no result" if pending_ids else None


class MockServer(ThreadingHTTPServer):
    """`respond(body)` returns text, an assistant message, `RawResponse` or `DROP_CONNECTION`."""

    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, respond):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.respond, self.requests, self.headers = respond, [], []
        self.paths = []
        self.listing = {"data": [{"id": "mock"}]}
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Ignore errors: clients disconnect when a job is stopped."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self._send_raw_response(RawResponse(200, self.server.listing))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.server.requests.append(body)
        self.server.paths.append(self.path)
        self.server.headers.append({k.lower(): v for k, v in self.headers.items()})
        if self.path == "/v1/chat/completions" and (error := find_history_error(body["messages"])):
            return self._send_raw_response(RawResponse(400, {"error": {"message": error}}))
        response = self.server.respond(body)
        if response is DROP_CONNECTION:
            self.close_connection = True
            return None
        if not isinstance(response, RawResponse):
            message = (
                {"role": "assistant", "content": response}
                if isinstance(response, str)
                else response
            )
            usage = {"prompt_tokens": len(json.dumps(body)) // 4, "completion_tokens": 10}
            choice = {"message": message, "finish_reason": "stop"}
            response = RawResponse(200, {"choices": [choice], "usage": usage})
        return self._send_raw_response(response)

    def _send_raw_response(self, raw):
        data = json.dumps(raw.body).encode()
        self.send_response(raw.status)
        headers = {"content-type": "application/json", "content-length": len(data), **raw.headers}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass
