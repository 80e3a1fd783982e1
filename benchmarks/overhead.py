"""What the service adds around the default model: start-up, memory, idling, saving, HTTP and the client."""

import io
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import psutil
from PIL import Image

import denoised
from benchmarks import load
from benchmarks.timing import median_seconds
from denoised.model.loading import load_pipeline
from denoised.model.sampling.saved_state import save_states
from denoised.settings import DEFAULT_MODEL, read_settings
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
    settings, port, library = read_settings(), free_port(), denoised.load()
    pipeline = load_pipeline(DEFAULT_MODEL, settings)
    recipe = pipeline.recipe(pipeline.samplers.table("fitted", pipeline.samplers.calibration.default_steps))
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        process = deployment.spawn([*DENOISED, "serve", "--port", port, "--data-dir", folder], environment())
        print(f"ready in {seconds_of(deployment.await_log, process, 'is ready'):.1f} s")

        rates = {"bare engine": [], "library": [], "HTTP, 16 clients": [], "denoised generate": []}
        for turn in range(ROUNDS):
            rates["bare engine"].append(IMAGES / seconds_of(list, pipeline.denoise(recipe, range(IMAGES))))
            rates["library"].append(IMAGES / seconds_of(library.generate, n=IMAGES))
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

        client = Client(f"http://127.0.0.1:{port}")
        one = {
            "library": library.generate,
            "HTTP": partial(client.post, "/v1/generate", headers={"Accept": "image/png"}),
        }
        for name, seconds in median_seconds(one).items():
            print(f"one picture, {name:8}{1000 * seconds:6.1f} ms")

        held = pipeline.begin(recipe, range(2 * pipeline.batch))
        saving = seconds_of(lambda: deployment.redis.rpush("probe", *save_states(held, pipeline.signature)))
        print(f"saving {len(held)} images' state: {saving / settings.save_seconds:.2%} of the time between saves")
        children = dict(zip(("Redis", "worker", "API"), psutil.Process(process.pid).children(), strict=True))
        time_routes(client)
        for name, child in children.items():
            print(f"{name:8}{child.memory_info().rss / 1e6:6.0f} MB, idle at {child.cpu_percent(2):.1f}% of a core")
        print(f"denoised --help: {seconds_of(run, '--help'):.2f} s")
        importing = "import time; began = time.perf_counter(); import denoised; print(time.perf_counter() - began)"
        print(f"import denoised: {float(subprocess.check_output([sys.executable, '-c', importing])):.3f} s")
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
