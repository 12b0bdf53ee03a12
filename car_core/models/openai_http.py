"""What the clients of the Chat Completions and Responses APIs share."""

from typing import Any

from car_core.models.base import InfrastructureError, Model, RequestRejectedError
from car_core.models.endpoints import is_hosted_api
from car_core.models.http_client import Attempt, HttpClient
from car_core.models.ollama_chat import TruncationGuard
from car_core.models.refusals import find_refused_setting
from car_core.models.settings import get_setting_path
from car_core.models.transport import Transport, build_bearer_headers
from car_core.trace.history import HistoryFormat


class OpenAIClient(HttpClient):
    def __init__(self, model: Model, history_format: HistoryFormat) -> None:
        super().__init__(model, self.create_transport(model), history_format)
        self.truncation_guard = TruncationGuard(model)
        self._effort_path = get_setting_path(self.api, "reasoning_effort") or ""
        self._disables_reasoning_for_logprobs = False

    def create_transport(self, model: Model) -> Transport:
        is_openai = is_hosted_api(model) and model.provider.startswith("openai")
        return Transport(model, _build_sdk_headers if is_openai else build_bearer_headers)

    def get_path(self, endpoint: str) -> str:
        return endpoint

    def build_settings_body(self, attempt: Attempt) -> dict[str, Any]:
        settings, path = attempt.settings, self._effort_path
        is_needed = attempt.request.top_logprobs and self._disables_reasoning_for_logprobs
        if is_needed and not self.refused_settings.contains(path, "none"):
            settings.values.setdefault(path, "none")
        return settings.to_body()

    def adapt_to_error(self, attempt: Attempt, error: InfrastructureError) -> bool:
        # Reasoning models give log-probabilities, and take a temperature, only with no reasoning.
        if (
            attempt.request.top_logprobs
            and type(error) is RequestRejectedError
            and self._effort_path not in attempt.settings.values
            and not self.refused_settings.contains(self._effort_path, "none")
            and find_refused_setting(error.body, ["temperature", "logprobs"])
        ):
            self._disables_reasoning_for_logprobs = True
            return True
        return super().adapt_to_error(attempt, error)

    async def describe_models(self) -> dict[str, str | None]:
        listing = await self.transport.send_json("GET", self.get_path("/models"))
        return dict.fromkeys(entry["id"] for entry in listing.get("data") or ())


def _build_sdk_headers(key: str) -> dict[str, str]:
    """Add the organization and project that the SDK reads from the environment."""
    import openai

    with openai.OpenAI(api_key=key) as sdk:
        headers = {
            name: text for name, text in sdk.default_headers.items() if isinstance(text, str)
        }
    return headers | build_bearer_headers(key)
