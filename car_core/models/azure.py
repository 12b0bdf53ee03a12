"""Clients for Azure OpenAI, where a model's name is the name of a deployment."""

from urllib.parse import quote

from car_core.models.base import Model
from car_core.models.endpoints import parse_base_url
from car_core.models.openai_chat import OpenAIChat
from car_core.models.openai_http import OpenAIClient
from car_core.models.openai_responses import OpenAIResponses
from car_core.models.transport import Transport


class _AzureClient(OpenAIClient):
    def create_transport(self, model: Model) -> Transport:
        return Transport(model, lambda key: {"api-key": key})

    def get_path(self, endpoint: str) -> str:
        """Use the v1 API, unless the URL has a route or an `api-version` of its own."""
        url = parse_base_url(self.model)
        path = url.path.rstrip("/")
        if path.endswith("/v1") or "/deployments/" in path:
            return endpoint
        root = "" if path.endswith("/openai") else "/openai"
        if "api-version=" not in url.query:
            return f"{root}/v1{endpoint}"
        if endpoint == "/chat/completions":
            return f"{root}/deployments/{quote(self.model.name, safe='')}{endpoint}"
        return root + endpoint


class AzureChat(_AzureClient, OpenAIChat):
    pass


class AzureResponses(_AzureClient, OpenAIResponses):
    pass
