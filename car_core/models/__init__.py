"""Model backends: HTTP providers and Python functions."""

from car_core.models.base import (
    ContextLengthExceededError,
    InfrastructureError,
    JobCancelledError,
    Model,
    ModelResponse,
    Request,
)
from car_core.models.catalogue import list_models
from car_core.models.identity import (
    AnyModel,
    ModelLike,
    as_model,
    compute_fingerprint,
    get_model_name,
)
from car_core.models.prices import compute_cost

__all__ = [
    "AnyModel",
    "ContextLengthExceededError",
    "InfrastructureError",
    "JobCancelledError",
    "Model",
    "ModelLike",
    "ModelResponse",
    "Request",
    "as_model",
    "compute_cost",
    "compute_fingerprint",
    "get_model_name",
    "list_models",
]
