"""Large jobs are drawn and handed out in bounded memory."""

import io
import socket
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from denoised.pictures import png
from denoised.worker.task import BACKLOG_BYTES
from tests.deployment import eventually, megabytes
from tests.forking import ForkingDeployment
from tests.pictures import file_of

NOISE = np.random.default_rng(0).integers(0, 256, (512, 512, 3), dtype=np.uint8)
COUNT = 128


def ask_and_read_nothing(api, url):
    connection = socket.create_connection(("127.0.0.1", api.port))
    connection.sendall(f"GET {url} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
    return connection


def copies_of_noise(client, n):
    return client.ended(client.post("/v1/edit", files={"image": file_of(NOISE)}, data={"strength": 0, "n": n}).json())


@pytest.fixture(scope="module")
def service(tmp_path_factory, large):
    """With a job of 100 MB."""
    with ForkingDeployment(tmp_path_factory.mktemp("downloads")) as deployment:
        deployment.start_redis()
        deployment.start_worker(large, rig=["--trivial", "--batch", 2])
        deployment.api = deployment.start_api()
        deployment.job = copies_of_noise(deployment.api.client, COUNT)
        yield deployment


pytestmark = pytest.mark.processes


def test_an_edit_with_no_steps_does_not_pile_up_in_the_worker(service):
    """Each report takes all that waits, and stores it as one object."""
    assert len(service.job["images"]) == COUNT
    assert max(path.stat().st_size for path in service.objects()) < BACKLOG_BYTES + 3 * NOISE.size


def test_zips_arrive_together_while_other_readers_stall(service):
    api, url = service.api, service.job["urls"]["zip"]
    before = megabytes(api)
    with ExitStack() as stalled, ThreadPoolExecutor(3) as pool:
        for _ in range(12):
            stalled.enter_context(ask_and_read_nothing(api, url))
        first, *others = pool.map(lambda _: api.client.get(url).content, range(3))
        assert megabytes(api) - before < 100  # One zip's size.
    assert others == [first] * 2
    archive = zipfile.ZipFile(io.BytesIO(first))
    assert archive.testzip() is None and len(archive.namelist()) == COUNT
    assert not any(member.flag_bits & 0x8 for member in archive.infolist())  # Sizes come first, as Java needs.


def test_work_for_a_client_that_left_stops(service):
    api, process = service.api, psutil.Process(service.api.pid)
    before = process.io_counters().read_chars
    with ExitStack() as clients:
        for kind in ["preview"] * 6 + ["zip"] * 2:
            clients.enter_context(ask_and_read_nothing(api, service.job["urls"][kind]))
        eventually(lambda: process.io_counters().read_chars > before + 2e6, pause=0.005)
    time.sleep(1)
    assert process.io_counters().read_chars - before < 60e6


def test_a_preview_is_small_and_a_large_grid_is_refused(service):
    client = service.api.client
    preview = png.decode(client.get(service.job["urls"]["preview"]).content)
    assert preview.shape == (11 * 85, 12 * 85, 3) and preview[:85, :85].mean() == pytest.approx(NOISE.mean(), abs=1)
    inline = client.post("/v1/generate", json={"n": 65}, headers={"Accept": "image/png"})
    for refusal in (client.get(service.job["urls"]["grid"]), inline):
        assert (refusal.status_code, "the most is 64; download the job's zip" in refusal.text) == (422, True)
    grid = client.get(copies_of_noise(client, 3)["urls"]["grid"])
    assert np.array_equal(png.decode(grid.content), png.sheet([NOISE] * 3))


def test_a_picture_has_a_tag_and_a_length(service):
    client, (first, second, *_) = service.api.client, (image["url"] for image in service.job["images"])
    response = client.get(first)
    assert int(response.headers["content-length"]) == len(response.content) > NOISE.size
    known = {"If-None-Match": f'W/"other", W/{response.headers["etag"]}'}
    assert [client.get(url, headers=known).status_code for url in (first, second)] == [304, 200]


def test_a_picture_that_the_store_has_lost_is_said_to_be(service):
    client = service.api.client
    job = copies_of_noise(client, 1)
    for path in service.objects():
        if job["id"] in path.name:
            path.write_bytes(b"short")
    assert {client.get(url).status_code for url in (job["images"][0]["url"], job["urls"]["zip"])} == {410}
