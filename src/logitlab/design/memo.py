"""A thread-safe memoization cache for work that the trials on one design share."""

from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


class MemoCache:
    """Computes each key's value once. Pickling gives an empty cache."""

    def __init__(self) -> None:
        self.futures: dict[Hashable, Future[Any]] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return MemoCache, ()

    def get_or_compute[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return the value cached under `key`, calling `compute` on the first request.

        Concurrent callers block until the first has finished. An exception is cached too.
        """
        new_future: Future[T] = Future()
        future = self.futures.setdefault(key, new_future)
        if future is new_future:
            try:
                future.set_result(compute())
            except BaseException as error:
                future.set_exception(error)
        return future.result()
