"""The interface through which a running job calls models, reports progress and is stopped."""

import asyncio
import copy
from collections.abc import Awaitable, Callable, Hashable, Iterable
from typing import Any, Self, cast

from car_core.errors import CarError, InputError, ProviderError
from car_core.file_access import record_access
from car_core.models.base import (
    Backend,
    InfrastructureError,
    JobCancelledError,
    Model,
    ModelResponse,
    Request,
)
from car_core.models.endpoints import create_client
from car_core.models.function_fingerprint import freeze_fingerprints, get_function_key
from car_core.models.functions import Callback, FunctionModel
from car_core.models.identity import AnyModel
from car_core.models.prices import is_scripted
from car_core.models.providers import DEFAULT_CONCURRENCY
from car_core.runtime.budget import Budget, UsageTotals
from car_core.runtime.budget_tracker import BudgetTracker
from car_core.runtime.cancellation import Cancellation, StopReason
from car_core.runtime.client import ModelClient
from car_core.runtime.cost_meter import CostMeter
from car_core.runtime.progress import Progress, ProgressReporter, RetryReporter
from car_core.runtime.resources import JobResources
from car_core.runtime.store import Store, decode_response
from car_core.runtime.work_cache import WorkCache


class Session:
    """Every model call of a job goes through `generate_response`. Only `stop` is thread-safe.

    All mutable state is in the components, which the views from `with_concurrency` share.
    """

    def __init__(
        self,
        budget: Budget | None = None,
        *,
        store: Store | None = None,
        concurrency: int | None = None,
        on_progress: Callable[[Progress], None] | None = None,
        on_notice: Callable[[str], None] | None = None,
        redraw: bool = False,
        on_checkpoint: Callable[[Any, Any], None] | None = None,
    ) -> None:
        """`on_notice` receives a message whenever a request has been retried for long."""
        if concurrency is not None and concurrency < 1:
            raise InputError(f"concurrency must be at least 1, got {concurrency}.")
        self.budget, self.concurrency = budget or Budget(), concurrency
        self.store = None if store is None else WorkCache(store, redraw)
        self._cancellation, self._resources = Cancellation(), JobResources()
        self._tracker = BudgetTracker(self.budget, self._cancellation)
        self._reporter, self._retries = ProgressReporter(on_progress), RetryReporter(on_notice)
        self._on_checkpoint = on_checkpoint
        self._clients: dict[Hashable, ModelClient] = {}
        self._scripted_functions: set[Hashable] = set()
        self.stop, self.fail = self._cancellation.stop, self._cancellation.fail
        self.await_unless_stopped = self._cancellation.await_unless_stopped
        self.report_progress = self._reporter.report
        self.get_resource = self._resources.get_resource

    def with_concurrency(self, concurrency: int | None) -> Self:
        """Return a view of the job with a harness's `concurrency`, unless the job has its own."""
        if concurrency is None or self.concurrency is not None:
            return self
        view = copy.copy(self)
        view.concurrency = concurrency
        return view

    async def run[T](self, work: Callable[[Session], Awaitable[T]]) -> T:
        """Run `work(self)`. A fatal error is raised at the end, with the result in `partial`."""
        self._cancellation.loop = asyncio.get_running_loop()
        result = None
        async with self._resources.exit_stack as exit_stack:
            exit_stack.enter_context(freeze_fingerprints())
            if cache := self.store:
                exit_stack.enter_context(cache.record_job())
            try:
                result = await work(self)
                if cache and cache.has_reused_outdated_work and not self.stop_reason:
                    result = await work(self)
            except JobCancelledError:
                if self.error is None:
                    raise self._cancellation.create_no_result_error() from None
            except InfrastructureError as error:
                self.fail(ProviderError(str(error)))
            finally:
                self._reporter.cancel()
        if self.error is not None:
            self.error.partial = result
            raise self.error
        return cast(T, result)

    def save_checkpoint(self, job: object, result: object) -> None:
        """Store an intermediate `result` of `job`, unless it may rest on outdated work."""
        if self._on_checkpoint and not (self.store and self.store.has_reused_outdated_work):
            self._on_checkpoint(job, result)

    async def generate_response(
        self, model: AnyModel, request: Request, key: str | None = None, owner: str = ""
    ) -> ModelResponse:
        """Return the model's response. If `key` is given, read and write it in the store.

        `owner` is the id of the run that the stored entry belongs to. Raises InfrastructureError if
        the request fails, and JobCancelledError once the job has ended.
        """
        store = self.store if key else None
        access_log = None
        if key and store:
            key, access_log = await store.bind_key(key, model)
            if cached_response := store.get(key):
                return decode_response(cached_response)
        try:
            client = self._get_client(model)
            if self.store and owner and not client.is_instant:
                self.store.require_run(owner)  # another tab may have deleted it
            with record_access(access_log):
                response = await client.send_request(request)
            if not isinstance(model, Model) and not self._is_cost_known(model, response):
                self._tracker.record_unpriced_function_call()
            if self.store and response.model:
                self.store.record_reported_name(model, response.model)
            if key and store and not client.is_instant:
                store.put_response(key, response, owner)
        except CarError as error:
            self.fail(error)
            raise JobCancelledError from None
        return response

    def register_scripted(self, models: Iterable[AnyModel | None]) -> None:
        """Count the calls of the functions among `models` as free."""
        self._scripted_functions.update(get_function_key(m) for m in models if callable(m))

    def clear_error(self) -> None:
        """Keep `run` from raising the fatal error, because the result reports it."""
        self._cancellation.error = None

    def get_max_concurrency(self, model: AnyModel) -> int:
        """Return the maximum number of concurrent requests to `model`: 1 for an inline function."""
        if isinstance(model, Model):
            return self.concurrency or model.provider_spec.concurrency
        is_concurrent = self.get_callback(model).is_concurrent
        return (self.concurrency or DEFAULT_CONCURRENCY) if is_concurrent else 1

    def get_callback(self, function: Callable[..., Any]) -> Callback:
        return self._resources.get_callback(function, self.concurrency)

    def create_callback(self, function: Callable[..., Any]) -> Callback:
        """Wrap `function` without caching it, which would keep it alive for the whole job."""
        return self._resources.create_callback(function, self.concurrency)

    @property
    def stop_reason(self) -> StopReason | None:
        return self._cancellation.reason

    @property
    def error(self) -> CarError | None:
        return self._cancellation.error

    @property
    def retry_reason(self) -> str | None:
        """The latest retryable error's message. The next success resets it to None."""
        return self._retries.reason

    @property
    def spend(self) -> UsageTotals:
        return self._tracker.spend

    @property
    def calls(self) -> int:
        return self._tracker.calls

    @property
    def calls_left(self) -> int | None:
        return None if self.budget.max_calls is None else self.budget.max_calls - self.calls

    def _is_cost_known(self, function: Callable[..., Any], response: ModelResponse) -> bool:
        return (
            is_scripted(function)
            or response.usage.cost is not None
            or get_function_key(function) in self._scripted_functions
        )

    def _get_client(self, model: AnyModel) -> ModelClient:
        key = repr(model) if isinstance(model, Model) else get_function_key(model), self.concurrency
        if (client := self._clients.get(key)) is None:
            client = self._clients[key] = self._create_client(model)
        return client

    def _create_client(self, model: AnyModel) -> ModelClient:
        backend: Backend
        if isinstance(model, Model):
            meter, max_concurrency = CostMeter(model), self.get_max_concurrency(model)
            backend = provider_client = create_client(model)
            self._resources.exit_stack.push_async_callback(provider_client.aclose)
        else:
            meter, max_concurrency = None, self.concurrency or DEFAULT_CONCURRENCY
            backend = FunctionModel(self.get_callback(model))
        return ModelClient(
            backend, meter, max_concurrency, self._tracker, self._cancellation, self._retries
        )
