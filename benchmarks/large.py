"""The service with a 256×256 model: the DDPM architecture, with random weights."""

import tempfile
from pathlib import Path

import psutil

from benchmarks.overhead import photo, seconds_of
from tests import models
from tests.deployment import DENOISED, Client, Deployment, environment, free_port


def main():
    port = free_port()
    with tempfile.TemporaryDirectory() as folder, Deployment(folder) as deployment:
        models.save(Path(folder, "large"), models.DDPM_256)
        command = [*DENOISED, "serve", "--port", port, "--data-dir", folder, "--model", Path(folder, "large")]
        for start in ("first start", "next start"):
            process = deployment.spawn(command, environment())
            print(f"{start}: {seconds_of(deployment.await_log, process, 'is ready'):.1f} s", flush=True)
            if start == "first start":
                process.terminate()
                process.wait()
        client = Client(f"http://127.0.0.1:{port}")
        print(f"one image at the default steps: {seconds_of(client.draw):.1f} s")
        job = client.submit(n=10, steps=2)
        print(f"ten images in two steps: {seconds_of(client.ended, job):.1f} s")
        for name in ("grid", "zip", "preview"):
            print(f"{name} of ten: {1000 * seconds_of(client.get, job['urls'][name]):.0f} ms")
        upload = {"files": {"image": photo(8160, 6120)}, "data": {"strength": 0}, "headers": {"Accept": "image/png"}}
        print(f"upload of 50 megapixels: {1000 * seconds_of(client.post, '/v1/edit', **upload):.0f} ms")
        print(f"worker: {psutil.Process(process.pid).children()[1].memory_info().rss / 1e6:.0f} MB")
        process.terminate()
        process.wait()


if __name__ == "__main__":
    main()
