"""Iteration in bounded memory, for work on local threads."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor


def drain_list[Value](values: list[Value]) -> Iterator[Value]:
    """Empty ``values`` while yielding them in order, so that each is freed once it is used."""
    values.reverse()
    while values:
        yield values.pop()


def map_stream[Value, Result](
    function: Callable[[Value], Result], values: Iterable[Value], thread_count: int
) -> list[Result]:
    """Apply ``function`` while ``values`` are produced, with ``thread_count`` of them pending."""
    with ThreadPoolExecutor(thread_count) as pool:
        futures: list[Future[Result]] = []
        for value in values:
            if len(futures) >= thread_count:
                futures[-thread_count].result()
            futures.append(pool.submit(function, value))
        return [future.result() for future in futures]


def map_on_threads[Value, Result](
    function: Callable[[Value], Result], values: Iterable[Value], thread_count: int
) -> list[Result]:
    """Apply ``function`` to ``values``, and release each once it is used.

    A single thread is the calling thread.
    """
    pending = list(values)
    thread_count = min(thread_count, len(pending))
    if thread_count <= 1:
        return [function(value) for value in drain_list(pending)]
    pool = ThreadPoolExecutor(thread_count)
    try:
        futures = [pool.submit(function, value) for value in drain_list(pending)]
        return [future.result() for future in futures]
    finally:
        pool.shutdown(cancel_futures=True)
