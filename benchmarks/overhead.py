"""What the service adds around the default model: start-up, memory, idling, saving, HTTP and the client."""

import io
import statistics
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks import load
from benchmarks.timing import median_seconds
from denoised.model import drawing
from denoised.model.loading import repertoire_of
from denoised.model.network import load_network
from denoised.model.row import freeze
from denoised.settings import DEFAULT_MODEL, read_settings
from denoised.worker.holding import SAVE_SECONDS
from tests.deployment import DENOISED, Client, Deployment, environment, free_port, run

IMAGES, BULK_IMAGES, ROUNDS = 96, 256, 3


def seconds_of(action, *arguments, **options):
    began = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - began


def photo(width, height):
    file = io.BytesIO()
    Image.effect_noise((width // 4, height // 4), 60).convert("RGB").resize((width, height)).save(file, "JPEG")
    return file.getvalue()


def time_routes(client):
    def timed(name, method, url, **options):
        [seconds] = median_seconds(
            {name: lambda: client.request(method, url, **options).raise_for_status()}, 1
        ).values()
        print(f"{name:34}{1000 * seconds:8.1f} ms")

    for n in (8, 80):
        job = client.ended(client.submit(n=n))
        for name, url in {"image": job["images"][0]["url"], **job["urls"]}.items():
            timed(f"{name} of {n} images", "GET", url)
    for path in ("/", "/v1/models", "/v1/jobs", "/metrics"):
        timed(path, "GET", path)
    for width, height in ((2600, 1950), (8160, 6120)):
        upload = {
            "files": {"image": photo(width, height)},
            "data": {"strength": 0},
            "headers": {"Accept": "image/png"},
        }
        timed(f"upload of {width * height / 1e6:.0f} megapixels", "POST", "/v1/edit", **upload)


def main():
    network, port = load_network(DEFAULT_MODEL, read_settings()), free_port()
    repertoire = repertoire_of(network)
    table = repertoire.table("fitted", repertoire.calibration.default_steps)
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        process = deployment.spawn([*DENOISED, "serve", "--port", port, "--data-dir", folder], environment())
        print(f"ready in {seconds_of(deployment.await_log, process, 'is ready'):.1f} s")
        rows = drawing.start(network.checkpoint, table, range(IMAGES))

        rates = {"bare engine": [], "HTTP, 16 clients": [], "denoised generate": []}
        for turn in range(ROUNDS):
            rates["bare engine"].append(IMAGES / seconds_of(drawing.finish, network, rows, network.batch))
            rates["HTTP, 16 clients"].append(load.rate(port, [load.post()] * 16, 6))
            bulk = (
                "generate",
                "--url",
                f"127.0.0.1:{port}",
                "-n",
                BULK_IMAGES,
                "--out",
                Path(folder, str(turn)),
            )
            rates["denoised generate"].append(BULK_IMAGES / seconds_of(lambda: run(*bulk).check_returncode()))  # noqa: B023
        for name, measured in rates.items():
            share = statistics.median(rate / bare for rate, bare in zip(measured, rates["bare engine"], strict=True))
            print(f"{name:20}{statistics.median(measured):6.1f} images/s {share:5.0%}")

        held = rows[: 2 * network.batch]
        saving = seconds_of(lambda: deployment.redis.rpush("probe", *freeze(held, network.signature)))
        print(f"saving {len(held)} images' state: {saving / SAVE_SECONDS:.2%} of the time between saves")
        children = dict(zip(("Redis", "worker", "API"), psutil.Process(process.pid).children(), strict=True))
        time_routes(Client(f"http://127.0.0.1:{port}"))
        for name, child in children.items():
            print(f"{name:8}{child.memory_info().rss / 1e6:6.0f} MB, idle at {child.cpu_percent(2):.1f}% of a core")
        print(f"denoised --help: {seconds_of(run, '--help'):.2f} s")
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
