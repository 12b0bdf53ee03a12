"""Names and fingerprints of models. Stored work is reused only under an equal fingerprint."""

from collections.abc import Callable
from typing import Any

from car_core.errors import InputError
from car_core.models.base import Model
from car_core.models.endpoints import resolve_base_url
from car_core.models.function_fingerprint import compute_function_fingerprint
from car_core.models.functions import get_function_name
from car_core.trace import compute_hash
from car_core.trace.stored_names import get_stored_name

AnyModel = Model | Callable[..., Any]
ModelLike = str | AnyModel


def as_model(model: ModelLike) -> AnyModel:
    if isinstance(model, str):
        return Model(model)
    if not (isinstance(model, Model) or callable(model)):
        raise InputError(
            'model must be a name such as "ollama:qwen3" or a function, '
            f"got {get_function_name(model)}."
        )
    return model


def get_model_name(model: ModelLike) -> str:
    model = as_model(model)
    return model.model if isinstance(model, Model) else get_function_name(model)


def to_hashed_settings(model: Model) -> dict[str, object]:
    """Return the settings of `model` for hashing. The keys and their order are a stored format."""
    return {
        "model": model.model,
        "base_url": model.base_url,
        "api_key_env": model.api_key_env,
        "temperature": model.temperature,
        "top_p": model.top_p,
        "max_tokens": model.max_tokens,
        "context_window": model.context_window,
        "timeout": model.timeout,
        "extra": model.extra,
        # Version 1 fingerprints have no such key.
        **({"headers": model.headers} if model.headers else {}),
    }


def compute_fingerprint(component: object) -> str:
    """Return the fingerprint of a `Model` or a callable.

    A function's behaviour cannot be compared across processes, so its stored rollouts are reused in
    another process only if it has a `fingerprint` attribute.
    """
    if isinstance(component, Model):
        settings = to_hashed_settings(component) | {"timeout": None, "api_key_env": None}
        # OLLAMA_HOST is not in the stored format's hash. `ModelDependency` covers it.
        return compute_hash(
            settings, None if component.provider == "ollama" else resolve_base_url(component)
        )
    if isinstance(declared_fingerprint := getattr(component, "fingerprint", None), str):
        return declared_fingerprint
    owner = getattr(component, "__self__", None)
    if isinstance(declared_fingerprint := getattr(owner, "fingerprint", None), str):
        method_name = (get_stored_name(component) or get_function_name(component)).rpartition(".")[
            2
        ]
        return f"{declared_fingerprint}.{method_name}"
    return compute_function_fingerprint(component)
