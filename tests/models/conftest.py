import pytest

import car_core as car
from car_core.models.providers import PROVIDERS
from tests.support.strict_apis import STRICT_APIS


@pytest.fixture
def connect(serve):
    """Return a function that starts a provider's strict mock, with its `server` and `model`."""

    def start_api(provider, **settings):
        api = STRICT_APIS[provider]()
        api.server = serve(api)
        has_version_in_url = provider in ("openai", "openai-responses", "gemini")
        url = api.server.url if has_version_in_url else api.server.url.removesuffix("/v1")
        api.model = car.Model(f"{provider}:mock", url, **settings)
        return api

    return start_api


@pytest.fixture(params=PROVIDERS)
def api(request, connect):
    return connect(request.param)
