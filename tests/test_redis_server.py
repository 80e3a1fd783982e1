"""A Redis that is full, evicts, does not persist, or has lost the end of its file."""

import asyncio

import pytest

from tests.deployment import DENOISED, Client, Deployment, environment, eventually, free_port, pause, resume, run
from tests.servers import fill_disk

pytestmark = pytest.mark.processes


@pytest.mark.parametrize("results_url", ["folder", "redis"])
def test_at_maxmemory_new_jobs_get_503_and_accepted_ones_go_on(deployment, tiny, results_url):
    deployment.settings |= {"results_url": "redis"} if results_url == "redis" else {}
    client, worker = deployment.start_api().client, deployment.start_worker(tiny)
    earlier = client.ended(client.submit(seed=1))
    pause(worker)
    accepted = client.submit(seed=1)
    deployment.redis.config_set("maxmemory", 1)
    resume(worker)
    refusal = client.post("/v1/generate")
    assert (refusal.status_code, "maxmemory" in refusal.text, "retry-after" in refusal.headers) == (503, True, True)
    client.when(accepted, lambda job: job["waiting_for"] if results_url == "redis" else job["finished_at"])
    pictures = client.pictures(earlier)
    assert client.delete(earlier["urls"]["job"]).status_code == 204
    deployment.redis.config_set("maxmemory", 0)
    assert client.pictures(accepted) == pictures and client.job(accepted)["attempts"] == 1


@pytest.mark.parametrize("role", ["api", "worker"])
def test_an_evicting_redis_is_refused(deployment, tiny, role):
    deployment.redis.config_set("maxmemory-policy", "allkeys-lru")
    process = deployment.spawn([*DENOISED, role], environment(**deployment.settings, models=tiny, port=0))
    assert process.wait(30) == 2
    [line] = process.log.read_text().splitlines()
    assert "maxmemory-policy noeviction" in line


def test_a_redis_that_comes_later_is_checked_then(deployment):
    deployment.redis.config_set("maxmemory-policy", "allkeys-lru")
    deployment.redis.config_set("appendonly", "no")
    deployment.redis.config_set("requirepass", "not-yet")
    api = deployment.start_api()
    deployment.redis.config_set("requirepass", "")
    eventually(lambda: "not set up to keep jobs safely" in api.client.get("/v1/jobs").text)
    deployment.await_log(api, "maxmemory-policy noeviction", 10)
    deployment.redis.config_set("maxmemory-policy", "noeviction")
    eventually(lambda: api.client.get("/v1/jobs").is_success)
    assert api.log.read_text().count("Redis does not persist") == 1


def test_a_redis_that_will_not_say_is_used(deployment):
    deployment.redis.execute_command("ACL SETUSER default -info -config")
    assert deployment.start_api().client.get("/v1/jobs").is_success


def test_a_burst_of_event_streams_is_no_outage(deployment, tiny):
    """Redis is far away, so the last stream waits for its turn for longer than the timeout."""
    pause(deployment.start_worker(tiny))
    path = deployment.start_api().client.submit()["urls"]["events"]

    async def pass_on(reader, writer, delay):
        while data := await reader.read(2**16):
            await asyncio.sleep(delay)
            writer.write(data)

    async def relay(reader, writer):
        from_redis, to_redis = await asyncio.open_unix_connection(deployment.redis.get_connection_kwargs()["path"])
        await asyncio.gather(pass_on(reader, to_redis, 0), pass_on(from_redis, writer, 0.12))

    async def status(port):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
        line = await reader.readline()
        writer.close()
        return line.split()[1]

    async def burst():
        server = await asyncio.start_server(relay, "127.0.0.1", port := free_port())
        api = await asyncio.to_thread(deployment.start_api, redis_url=f"redis://127.0.0.1:{port}")
        statuses = await asyncio.gather(*(status(api.port) for _ in range(1000)))
        server.close()
        return statuses

    assert set(asyncio.run(burst())) == {b"200"}


def serve(deployment, data_dir, tiny):
    port = free_port()
    command = [*DENOISED, "serve", "--model", tiny, "--port", port, "--data-dir", data_dir]
    process = deployment.spawn(command, environment(lease_seconds=2))
    deployment.await_log(process, "is ready")
    return process, Client(f"http://127.0.0.1:{port}")


def test_serve_after_a_full_disk_and_a_power_cut(disk, tmp_path, tiny):
    with Deployment(tmp_path) as deployment:
        process, client = serve(deployment, disk, tiny)
        kept, unwanted = client.submit(), client.ended(client.submit())
        pictures = client.pictures(kept)
        assert len(list((disk / "results").glob(f"*{kept['id']}*"))) == 1
        filler = fill_disk(disk)
        deployment.await_log(process, f"the disk of {disk} is full; delete jobs or other files", 30)
        eventually(lambda: client.delete(unwanted["urls"]["job"]).status_code in (204, 404))
        eventually(lambda: not list((disk / "results").glob(f"*{unwanted['id']}*")))
        process.terminate()
        process.wait(30)

        filler.unlink()
        [appended] = disk.glob("appendonlydir/*.incr.aof")
        with appended.open("ab") as file:
            file.write(b"*3\r\n$3\r\nSE" + bytes(3 * 2**20))
        process, client = serve(deployment, disk, tiny)
        assert client.pictures(kept) == pictures and "zero bytes, as a power cut" in process.log.read_text()
        process.terminate()
        process.wait(30)

    appended.write_bytes(appended.read_bytes().replace(b"\r\n*", b"\r\n?", 9))
    [line] = run("serve", "--model", tiny, "--port", 0, "--data-dir", disk).stderr.splitlines()[-1:]
    assert "append-only file is damaged" in line and "redis-check-aof --fix" in line
