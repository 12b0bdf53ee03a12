"""List the models that a server provides."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

from car_core.errors import ProviderError
from car_core.models.base import InfrastructureError, Model
from car_core.models.endpoints import create_client


def list_models(
    provider: str, base_url: str | None = None, api_key_env: str | None = None
) -> list[str]:
    model = Model(f"{provider}:any", base_url, api_key_env, timeout=10)
    with ThreadPoolExecutor(1) as executor:  # the calling thread may have a running event loop
        return executor.submit(asyncio.run, _fetch_model_names(model)).result()


async def _fetch_model_names(model: Model) -> list[str]:
    async with aclosing(create_client(model)) as client:
        try:
            return sorted(await client.describe_models())
        except InfrastructureError as error:
            raise ProviderError(str(error)) from None
        except LookupError, TypeError, ValueError:
            raise ProviderError("That server does not list models. Check its URL.") from None
