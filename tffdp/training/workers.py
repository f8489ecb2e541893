"""Spreading clients over the cores. NumPy and TensorFlow release the GIL, so threads will do."""

import collections
import concurrent.futures
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import joblib
import numpy as np
import threadpoolctl

Result = TypeVar("Result")
_MOST_THREADS = 8


def in_order(tasks: Sequence[Callable[[], Result]], *, parallel: bool) -> Iterator[Result]:
    """The tasks' results, in order, so that sums do not depend on timing. Few are held at once."""
    threads = min(_cores(), len(tasks), _MOST_THREADS) if parallel else 1
    if threads <= 1:
        yield from map(_quietly, tasks)
        return
    # A core for each client beats all cores on each client's small products.
    with (
        _blas().limit(limits=max(_cores() // threads, 1), user_api="blas"),
        concurrent.futures.ThreadPoolExecutor(threads) as pool,
    ):
        pending: collections.deque[concurrent.futures.Future[Result]] = collections.deque()
        try:
            for task in tasks:
                pending.append(pool.submit(_quietly, task))
                if len(pending) > 2 * threads:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)


def _quietly(task: Callable[[], Result]) -> Result:
    with np.errstate(all="ignore"):  # what overflows is caught by its norm
        return task()


_cores = functools.cache(joblib.cpu_count)
_blas = functools.cache(threadpoolctl.ThreadpoolController)
