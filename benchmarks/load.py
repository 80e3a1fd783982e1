"""Closed-loop clients on loopback: each sends its next request when the last is answered."""

import asyncio
import json
import time


async def _client(port, make_request, deadline, pause):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    latencies = []
    while time.perf_counter() < deadline:
        began = time.perf_counter()
        writer.write(make_request())
        head = (await reader.readuntil(b"\r\n\r\n")).lower()
        assert head.startswith(b"http/1.1 20"), head
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        latencies.append(time.perf_counter() - began)
        if pause:
            await asyncio.sleep(pause)
    writer.close()
    return latencies


def drive(port, clients, seconds, pause=0):
    """Each client's latencies, and the time until the last answer. A client is a function to request bytes."""

    async def run():
        return await asyncio.gather(*(_client(port, client, began + seconds, pause) for client in clients))

    began = time.perf_counter()
    return asyncio.run(run()), time.perf_counter() - began


def rate(port, clients, seconds):
    latencies, taken = drive(port, clients, seconds)
    return sum(map(len, latencies)) / taken


def get(path):
    request = f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode()
    return lambda: request


def post(accept="image/png", **fields):
    """Every request has a seed of its own."""
    seeds = iter(range(1000, 2**32, 256))

    def make_request():
        body = json.dumps(fields | {"seed": next(seeds)})
        head = f"POST /v1/generate HTTP/1.1\r\nHost: localhost\r\nAccept: {accept}\r\nContent-Type: application/json"
        return f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()

    return make_request
