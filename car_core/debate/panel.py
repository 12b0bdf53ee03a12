"""The two debater models, the optional extractor model, and their token limits."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from car_core.errors import InputError
from car_core.models import (
    AnyModel,
    Model,
    ModelLike,
    as_model,
    compute_fingerprint,
    get_model_name,
)
from car_core.models.prices import is_scripted
from car_core.trace import compute_hash

OLLAMA_CONTEXT_WINDOW = 8192
"""The context window requested from Ollama if `Model.context_window` is not set."""
DEFAULT_CONTEXT_WINDOW = 32_768
MIN_CONTEXT_WINDOW = 1024

SAME_MODEL_NOTE = (
    "The same model is on both sides. It tends to share its own mistakes, so agreement means less."
)


@dataclass(frozen=True)
class Panel:
    models: tuple[AnyModel, AnyModel]
    extractor: AnyModel | None = None
    """The model that extracts an answer from a reply when the parser finds none."""

    @classmethod
    def from_models(cls, models: Sequence[ModelLike], extractor: ModelLike | None = None) -> Panel:
        if not isinstance(models, list | tuple) or len(models) != 2:
            raise InputError(
                "A debate needs exactly two models, such as ollama:qwen3 and ollama:deepseek-r1. "
                "To set a model against itself, name it twice."
            )
        extractor_model = as_model(extractor) if extractor else None
        panel = cls((_resolve_model(models[0]), _resolve_model(models[1])), extractor_model)
        if panel.context_window < MIN_CONTEXT_WINDOW:
            raise InputError(
                f"A debate needs a context window of {MIN_CONTEXT_WINDOW:,} or more, "
                f"got {panel.context_window:,}."
            )
        return panel

    @property
    def names(self) -> tuple[str, str]:
        first, second = map(get_model_name, self.models)
        return (first, second) if first != second else (f"{first} (A)", f"{second} (B)")

    @property
    def notes(self) -> tuple[str, ...]:
        first, second = (m.model if isinstance(m, Model) else m for m in self.models)
        return (SAME_MODEL_NOTE,) if first == second else ()

    @property
    def scripted(self) -> bool:
        return any(map(is_scripted, self.models))

    @property
    def context_window(self) -> int:
        """The smaller of the two context windows in tokens, since both models get the same text."""
        return min(
            getattr(m, "context_window", None) or DEFAULT_CONTEXT_WINDOW for m in self.models
        )

    @property
    def max_reply_tokens(self) -> int:
        return max(
            getattr(model, "max_tokens", None) or self.context_window for model in self.models
        )

    @cached_property
    def fingerprint(self) -> str:
        return compute_hash(
            [model and compute_fingerprint(model) for model in (*self.models, self.extractor)]
        )


def _resolve_model(model_like: ModelLike) -> AnyModel:
    model = as_model(model_like)
    if isinstance(model, Model) and model.provider_spec.sets_context_window:
        return model.with_defaults(context_window=OLLAMA_CONTEXT_WINDOW)
    return model
