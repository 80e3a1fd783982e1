"""Blocking work for a response, done on threads, and only for as long as its client is there."""

import asyncio
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

from fastapi import Request
from starlette.requests import ClientDisconnect

STORE_THREADS = ThreadPoolExecutor(8, "store")


async def unless_hung_up[Result](request: Request, work: Awaitable[Result]) -> Result:
    """Cancels the work and raises ClientDisconnect if the client leaves first. The body must have been read."""

    async def hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            return working.result()
        raise ClientDisconnect
    finally:
        working.cancel()
        watching.cancel()


async def consume[Item, Result](
    request: Request, threads: Executor, work: Callable[[Iterator[Item]], Result], items: Iterable[Item]
) -> Result:
    """`work(items)` on one of the threads. If the client leaves, it stops at the next item."""
    has_left = threading.Event()

    def while_wanted() -> Iterator[Item]:
        for item in items:
            if has_left.is_set():
                raise ClientDisconnect
            yield item

    try:
        return await unless_hung_up(request, asyncio.wrap_future(threads.submit(work, while_wanted())))
    finally:
        has_left.set()


async def next_piece(pieces: Iterator[bytes]) -> bytes:
    """Empty at the end."""
    return await asyncio.get_running_loop().run_in_executor(STORE_THREADS, partial(next, pieces, b""))


async def stream(first: bytes, pieces: Iterator[bytes]) -> AsyncIterator[bytes]:
    """A piece is made only when the last has been taken, so a client that stalls holds one, and no thread."""
    while first:
        yield first
        first = await next_piece(pieces)
