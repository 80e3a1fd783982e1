"""The processes that make up a service on one machine."""

import http.client
import logging
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from urllib.parse import urlsplit

from denoised.errors import UserError
from denoised.files import locked
from denoised.launch.listener import listen, url_of
from denoised.launch.supervisor import Child, Supervisor, own_command
from denoised.queue.layout import SLOW_WEBHOOK_QUEUE, WEBHOOK_QUEUE
from denoised.queue.private_redis import PrivateRedis
from denoised.queue.redis_files import RedisFiles
from denoised.settings import Settings, parse_models

log = logging.getLogger(__name__)


def run_stack(settings: Settings) -> int:
    """Redis, workers, webhook workers and API, until interrupted. Returns the exit status."""
    names = [spec.name for spec in parse_models(settings.models)]
    environment = {"DENOISED_DEFAULT_MODEL": settings.default_model or names[0]}
    with ExitStack() as resources:
        # The socket outlives the API process, so that clients wait through its restart and are not refused.
        listener = resources.enter_context(listen(settings))
        data_dir = None if settings.redis_url else _claim_data_dir(resources, settings.data_dir)
        supervisor = resources.enter_context(Supervisor())
        if data_dir:
            redis = PrivateRedis(data_dir)
            if (status := _start_redis(supervisor, redis, data_dir)) is not None:
                return status
            environment["DENOISED_REDIS_URL"] = redis.url
            # With a Redis of the user's, other hosts may take part, and they would not see this folder.
            environment["DENOISED_RESULTS_URL"] = settings.results_url or (data_dir / "results").as_uri()
        api_command = own_command("api", "--fd", str(listener.fileno()))
        api_command += [f"--only={name}" for name in names if data_dir]
        api = Child("the API", api_command, environment, inherits=(listener.fileno(),))
        worker = Child("the worker", _worker_command(settings), environment)
        supervisor.start([*_webhook_pools(settings, environment), worker, api])
        url = url_of(listener)
        if (status := supervisor.tend(until=lambda: _is_ready(url))) is not None:
            return status
        log.info("results are kept in %s", environment.get("DENOISED_RESULTS_URL", settings.results_url or "redis"))
        print(f"denoised is ready at {url}", flush=True)
        return supervisor.tend() or 0


def run_workers(settings: Settings, devices: list[str]) -> int:
    with Supervisor() as supervisor:
        command = _worker_command(settings)
        supervisor.start([Child(f"the worker on {d}", command, {"DENOISED_DEVICE": d}) for d in devices])
        return supervisor.tend() or 0


def run_webhooks(settings: Settings) -> int:
    with Supervisor() as supervisor:
        supervisor.start(_webhook_pools(settings, {}))
        return supervisor.tend() or 0


def _webhook_pools(settings: Settings, environment: dict[str, str]) -> list[Child]:
    queues = [WEBHOOK_QUEUE, SLOW_WEBHOOK_QUEUE] if settings.webhook_hosts else []
    return [Child(f"the pool of {queue}", own_command("webhooks", f"--queue={queue}"), environment) for queue in queues]


def _worker_command(settings: Settings) -> list[str]:
    return own_command("worker", *(f"--model={spec}" for spec in settings.models))


def _start_redis(supervisor: Supervisor, redis: PrivateRedis, data_dir: Path) -> int | None:
    redis.stop_leftover()
    files = RedisFiles(data_dir)
    child = Child("Redis", redis.command, before_start=files.prepare, while_running=files.watch_disk)
    supervisor.start([child])

    def is_up() -> bool:
        if child.delay:
            raise UserError(f"Redis did not start: {files.why_it_failed()}")
        return redis.answers()

    return supervisor.tend(until=is_up)


def _claim_data_dir(resources: ExitStack, data_dir: Path) -> Path:
    folder = data_dir.expanduser().resolve()
    with suppress(OSError):  # Locking says why.
        folder.mkdir(mode=0o700, parents=True)
    resources.enter_context(locked(folder, "stop the other `denoised serve`, or give another --data-dir"))
    return folder


def _is_ready(url: str) -> bool:
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=1)
    with suppress(OSError, http.client.HTTPException), closing(connection):
        connection.request("GET", "/readyz")
        if connection.getresponse().status == 200:
            return True
    time.sleep(0.1)
    return False
