"""Options, model selection and job execution shared by `debate` and `score-debate`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from car_core.cli import common
from car_core.errors import CarError, InputError

if TYPE_CHECKING:
    from car_core.debate import Panel
    from car_core.jobs.base import Job


Models = Annotated[
    list[str] | None,
    typer.Option("--model", help="A debater, as ollama:NAME or openai:NAME. Give two."),
]
Extractor = Annotated[
    str | None, typer.Option(help="A small third model, for replies that the parser cannot read.")
]
Limit = Annotated[int | None, typer.Option(min=1, help="Take a seeded sample of this size.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="Default: the server's.")]
TopP = Annotated[float | None, typer.Option(min=0, max=1, help="Default: the server's.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The longest reply, thinking included.")]
ContextWindow = Annotated[
    int | None, typer.Option(help="In tokens. Default: 8,192 on Ollama, else 32,768.")
]
Concurrency = Annotated[int | None, typer.Option(min=1, help="Requests in flight, per model.")]


def build_panel(names: list[str] | None, extractor: str | None, **settings: Any) -> Panel:
    from car_core.debate import Panel
    from car_core.models import Model

    if len(names or ()) != 2:
        raise InputError(
            "A debate needs two models. Give --model twice, such as "
            "--model ollama:qwen3 --model ollama:deepseek-r1."
        )
    extractor_model = Model(extractor) if extractor else None
    return Panel.from_models([Model(name, **settings) for name in names or ()], extractor_model)


def run_and_print[T](
    job: Job[T],
    max_calls: int | None,
    max_cost: float,
    print_result: Callable[[T], None],
    *,
    redraw: bool,
) -> T:
    """Run `job` and call `print_result`. On a CarError, print any partial result first."""
    try:
        result = common.run_job(job, max_calls, max_cost, redraw=redraw)
    except CarError as error:
        partial: Any = error.partial
        if partial is not None and partial.has_result:
            print_result(partial)
            common.print_stderr("Every reply so far is stored, so the same command will go on.")
        raise
    print_result(result)
    return result
