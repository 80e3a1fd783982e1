"""The durable Redis that `denoised serve` keeps in its data folder."""

import hashlib
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from redis import Redis, RedisError

from denoised.errors import UserError

# An accepted job is on disk before its 202 is sent, and Redis never drops a key by itself.
DURABILITY = [
    "--appendonly",
    "yes",
    "--appendfsync",
    "always",
    "--maxmemory-policy",
    "noeviction",
    "--save",
    "",
]
_LONGEST_SOCKET_PATH = 100


def find_program() -> str:
    if program := shutil.which("redis-server") or shutil.which("valkey-server"):
        return program
    raise UserError(
        "redis-server is not on the PATH; install it (`apt install redis-server`, `brew install redis`)"
        " or set DENOISED_REDIS_URL"
    )


class PrivateRedis:
    def __init__(self, data_dir: Path) -> None:
        program, socket = find_program(), _socket_path(data_dir)
        self.url = f"unix://{quote(str(socket))}"
        self.command = [program, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"]
        self.command += ["--dir", str(data_dir), "--logfile", "redis.log", *DURABILITY]

    def answers(self) -> bool:
        with suppress(RedisError), Redis.from_url(self.url, socket_timeout=1) as redis:
            return bool(redis.ping())
        return False

    def stop_leftover(self) -> None:
        """A `serve` that was killed can leave its Redis running, and two must never share one file."""
        with suppress(RedisError), Redis.from_url(self.url, socket_timeout=30) as redis:
            redis.shutdown()
            time.sleep(0.1)


def _socket_path(data_dir: Path) -> Path:
    socket = data_dir / "redis.sock"
    if len(bytes(socket)) <= _LONGEST_SOCKET_PATH:
        return socket
    folder = Path(tempfile.gettempdir(), f"denoised-{hashlib.sha256(bytes(data_dir)).hexdigest()[:16]}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise UserError(f"{folder} belongs to another user; choose a --data-dir with a shorter path")
    return folder / socket.name
