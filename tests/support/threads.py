"""Another thread of the user's program."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor


@contextlib.contextmanager
def repeating(work):
    """It has done `work` once when the block starts. What it raises is raised at the end."""
    has_begun, is_over = threading.Event(), threading.Event()

    def repeat():
        try:
            work()
        finally:
            has_begun.set()
        while not is_over.is_set():
            work()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(repeat)
        has_begun.wait()
        try:
            yield
        finally:
            is_over.set()
    outcome.result()
