"""Which threads might yet make a call that a peer waits for."""

import asyncio
import contextlib
import http.server
import queue
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from collsafe._runtime import other_threads
from collsafe._runtime.cpython import frames


def installed(package, source, **variables):
    """The namespace of a module of an installed package."""
    variables["__name__"] = f"{package}.module"
    exec(compile(source, f"/venv/site-packages/{package}/module.py", "exec"), variables)
    return variables


def might_call(thread, once_in):
    """Judge the thread, when the function ``once_in`` is its innermost one."""
    deadline = time.monotonic() + 30
    while frames.of_thread(thread.ident).f_code.co_name != once_in:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading, "enumerate", lambda: [thread])
        return bool(other_threads.that_might_call(threading.get_ident()))


@contextlib.contextmanager
def running(target, *args, stop):
    thread = threading.Thread(target=target, args=args, daemon=True)
    thread.start()
    try:
        yield thread
    finally:
        stop()
        thread.join(30)


def own_function():
    pass


@pytest.mark.parametrize("is_own", [False, True])
def test_a_timer_is_judged_by_its_function(is_own):
    expire = installed("time_limit", "def expire(): pass")["expire"]
    timer = threading.Timer(600, own_function if is_own else expire)
    timer.start()
    try:
        assert might_call(timer, "wait") is is_own
    finally:
        timer.cancel()


@pytest.mark.parametrize("work", ["none", "callback", "task"])
def test_an_event_loop_is_judged_by_its_work(work):
    async def send_later():
        await event.wait()

    async def finish():
        event.set()
        await asyncio.sleep(0)
        loop.stop()

    def stop():
        asyncio.run_coroutine_threadsafe(finish(), loop)

    event = asyncio.Event()
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        if work == "callback":
            loop.call_later(600, own_function)
        if work == "task":
            loop.create_task(send_later())
        loop.run_until_complete(asyncio.sleep(0))
        with running(loop.run_forever, stop=stop) as thread:
            assert might_call(thread, "select") is (work != "none")


class OwnHandler(http.server.BaseHTTPRequestHandler):
    pass


@pytest.mark.parametrize("handler", [http.server.SimpleHTTPRequestHandler, OwnHandler])
def test_a_server_is_judged_by_its_handler(handler):
    with (
        http.server.HTTPServer(("127.0.0.1", 0), handler) as server,
        running(server.serve_forever, 0.05, stop=server.shutdown) as thread,
    ):
        assert might_call(thread, "select") is (handler is OwnHandler)


@pytest.mark.parametrize("timeout", [None, 600])
def test_a_prefetcher_with_a_full_queue_moves_only_at_its_timeout(timeout):
    def prefetch():
        batches.put(1, timeout=timeout)

    batches = queue.Queue(1)
    batches.put(0)
    with running(prefetch, stop=batches.get) as thread:
        assert might_call(thread, "wait") is (timeout is not None)


def test_a_pool_might_call_if_a_task_is_yet_to_begin():
    upload = installed("uploader", "def upload(done): done.acquire()")["upload"]
    done = threading.Lock()
    with ThreadPoolExecutor(1) as pool, done:
        pool.submit(upload, done)
        (thread,) = pool._threads
        assert not might_call(thread, "upload")
        pool.submit(own_function)
        assert might_call(thread, "upload")


def test_an_installed_program_counts_as_the_users():
    feed = installed("trainer", "def feed(done): done.wait()")["feed"]
    torch = type(sys)("torch")
    train = installed("trainer", "def train(step): return step()", torch=torch)["train"]
    done = threading.Event()
    with running(feed, done, stop=done.set) as thread:
        assert not might_call(thread, "wait")
        assert train(lambda: might_call(thread, "wait"))
