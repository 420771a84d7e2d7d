"""A thread that takes jobs, and sleeps in between."""

from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

T = TypeVar("T")


class Helper:
    """A daemon thread, unlike a ThreadPoolExecutor's, which the guard against hung tasks would take for the task's."""

    def __init__(self) -> None:
        self.jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = SimpleQueue()
        Thread(target=self.serve, name="rightnet-helper", daemon=True).start()

    def submit(self, job: Callable[[], T]) -> Future[T]:
        future: Future[T] = Future()
        self.jobs.put((future, job))
        return future

    def serve(self) -> None:
        while True:
            future, job = self.jobs.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:  # it is raised again in the thread that waits
                    future.set_exception(error)
