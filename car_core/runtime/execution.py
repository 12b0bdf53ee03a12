"""Run a job from synchronous code, and run awaitables with bounded concurrency."""

import asyncio
import itertools
import signal
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from car_core.runtime.session import Session

type JobFunction[T] = Callable[[Session], Awaitable[T]]


def run_blocking[T](session: Session, work: JobFunction[T]) -> T:
    """Run `work` to completion, on a separate thread if an event loop is running (notebooks).

    The first Ctrl-C stops the job and keeps its partial result. The second raises
    KeyboardInterrupt.
    """

    def handle_interrupt(*_: object) -> None:
        if session.stop_reason == "stopped":
            raise KeyboardInterrupt
        session.stop()

    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGINT, handle_interrupt) if is_main_thread else None
    try:
        if not _is_loop_running():
            return asyncio.run(session.run(work))
        with ThreadPoolExecutor(1) as executor:
            return executor.submit(asyncio.run, session.run(work)).result()
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGINT, previous_handler)


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


async def iterate_completed[T](
    awaitables: Iterable[Awaitable[T]], get_max_concurrency: Callable[[], int]
) -> AsyncIterator[tuple[int, T]]:
    """Yield (launch index, result) in completion order, with `get_max_concurrency()` in flight.

    `awaitables` is consumed lazily, so a generator can use earlier results to choose the next item.
    """
    indexed_awaitables = enumerate(awaitables)
    pending_tasks: dict[asyncio.Future[T], int] = {}
    try:
        while True:
            if not pending_tasks and get_max_concurrency() == 1:
                if (first := next(indexed_awaitables, None)) is None:
                    return
                yield first[0], await first[1]
                continue
            for index, awaitable in itertools.islice(
                indexed_awaitables, max(0, get_max_concurrency() - len(pending_tasks))
            ):
                pending_tasks[asyncio.ensure_future(awaitable)] = index
            if not pending_tasks:
                return
            completed_tasks, _ = await asyncio.wait(
                pending_tasks, return_when=asyncio.FIRST_COMPLETED
            )
            for task in sorted(completed_tasks, key=pending_tasks.__getitem__):
                yield pending_tasks.pop(task), task.result()
    finally:
        for task in pending_tasks:
            task.cancel()
        await asyncio.gather(*pending_tasks, return_exceptions=True)
