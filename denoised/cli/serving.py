"""`denoised serve`, `api`, `worker`, `webhooks` and `health`."""

import logging
import os
import signal
import socket
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

lazy from denoised.app import server
lazy from denoised.app.main import create_app
lazy from denoised.launch.listener import listen, url_of
lazy from denoised.launch.stack import run_stack, run_webhooks, run_workers
lazy from denoised.model.runtime.devices import visible
lazy from denoised.queue.connection import Connection
lazy from denoised.queue.scripts import Unreachable
lazy from denoised.queue.webhook_workers import run_pool
lazy from denoised.queue.worker import host_has_worker
lazy from denoised.results.storage import Storage
lazy from denoised.settings import Settings, misspelt_variables, parse_models, read_settings
lazy from denoised.webhooks import delivery
lazy from denoised.webhooks.signing import check_secret
lazy from denoised.worker.main import Worker, load

log = logging.getLogger(__name__)

Models = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        metavar="[NAME=]M",
        help="A Hub id (optionally @revision) or a folder; repeat it for several.",
        show_default="google/ddpm-cifar10-32",
    ),
]
Host = Annotated[str | None, typer.Option(help="Any but loopback needs keys or accounts.", show_default="127.0.0.1")]
Port = Annotated[int | None, typer.Option(show_default="8000")]
DataDir = Annotated[
    Path | None, typer.Option(help="Where jobs and results are kept.", show_default="~/.local/share/denoised")
]


def _settings(**flags: Any) -> Settings:
    for name, meant in misspelt_variables().items():
        log.warning("%s is not a setting, and is ignored; did you mean %s?", name, meant)
        del os.environ[name]  # Or each child would say so again.
    return read_settings(**flags)


def serve(model: Models = None, host: Host = None, port: Port = None, data_dir: DataDir = None) -> None:
    """Run the API, a worker for each device, webhook workers and, unless DENOISED_REDIS_URL is set, a private Redis."""
    settings = _settings(models=model, host=host, port=port, data_dir=data_dir)
    check_secret(settings)
    raise typer.Exit(run_stack(settings))


def api(
    host: Host = None,
    port: Port = None,
    fd: Annotated[int | None, typer.Option(hidden=True)] = None,
    only: Annotated[list[str] | None, typer.Option(hidden=True)] = None,
) -> None:
    """Run the API alone, on the Redis at DENOISED_REDIS_URL."""
    settings = _settings(host=host, port=port)
    listener = listen(settings) if fd is None else socket.socket(fileno=fd)
    app = create_app(settings, only or [])
    if fd is None:
        log.info("results are kept in %s", settings.results_url or "redis")
        print(f"denoised is listening at {url_of(listener)}", flush=True)
    server.run(app, listener)


def worker(model: Models = None) -> None:
    """Run a worker for each visible GPU, or one on the CPU, on the Redis at DENOISED_REDIS_URL."""
    for number in (signal.SIGTERM, signal.SIGINT):  # While loading, there is nothing to hand back.
        signal.signal(number, lambda *_: sys.exit(0))
    settings = _settings(models=model)
    specs, devices = parse_models(settings.models), visible(settings.device)
    if len(devices) > 1:
        raise typer.Exit(run_workers(settings, [str(device) for device in devices]))
    connection = Connection(settings)
    connection.check_at_start()  # These first, since loading can take minutes.
    storage = Storage(connection)
    raise typer.Exit(Worker([load(spec, settings) for spec in specs], connection, storage).run())


def webhooks(queue: Annotated[str | None, typer.Option(hidden=True)] = None) -> None:
    """Deliver webhooks with RQ's workers, on the Redis at DENOISED_REDIS_URL."""
    settings = _settings()
    check_secret(settings)
    if queue:
        connection = Connection(settings)
        connection.check_at_start()
        delivery.client()  # Before the workers are forked, so that they share its certificates.
        return run_pool(connection, queue)
    hosts = ", ".join(settings.webhook_hosts) or "no host, as DENOISED_WEBHOOK_HOSTS is empty"
    print(f"denoised delivers webhooks to {hosts}", flush=True)
    raise typer.Exit(run_webhooks(settings))


def health() -> None:
    """Succeed if a worker on this host is serving; for container health checks."""
    try:
        serving = host_has_worker(Connection(_settings()))
    except Unreachable as error:
        sys.exit(f"denoised: cannot reach Redis: {error}")
    if not serving:
        sys.exit("denoised: no worker on this host is serving")
