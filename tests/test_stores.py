"""Each kind of result store, and what happens when one is away, full or left untidy."""

import io
import shutil
import time
import zipfile
from datetime import datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from denoised.errors import UserError
from denoised.jobs.place import parse_places
from denoised.pictures import png
from denoised.queue.connection import Connection
from denoised.results import collector, storage
from denoised.results.folder_store import FolderStore
from denoised.results.opening import parse_url
from denoised.results.storage import ObjectName, Storage
from denoised.results.store import ObjectMissing, StoreFull
from denoised.settings import Settings
from tests.deployment import Deployment, eventually, pause, resume, run
from tests.pictures import file_of
from tests.servers import BUCKET, SeaweedFS, fill_disk

STEADY = {"n": 12, "seed": 5, "steps": 3}
JOB_ID = "a" * 32
NOISE = np.random.default_rng(0).integers(0, 256, (512, 512, 3), dtype=np.uint8)


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("s3")) as deployment, pytest.MonkeyPatch.context() as patch:
        server = SeaweedFS(deployment)
        server.start()
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server


@pytest.fixture(params=["folder", "s3", "redis"])
def kind(request, deployment):
    """Sets the deployment's store."""
    if request.param == "s3":
        request.getfixturevalue("s3")
        deployment.settings["results_url"] = f"s3://{BUCKET}/{deployment.folder.name}/"
    elif request.param == "redis":
        del deployment.settings["results_url"]
    return request.param


@pytest.fixture(scope="module")
def undisturbed(shared):
    return shared.api.client.draw(**STEADY)


def storage_of(deployment):
    connection = Connection(Settings(**deployment.settings))
    connection.prepare()
    return connection, Storage(connection)


def storage_in(folder):
    """With no Redis."""
    kept = Storage(Connection(Settings()))
    kept.store = FolderStore(folder)
    kept.stores = {kept.store.id: kept.store}
    return kept


def objects_of(store):
    return {name for name in store.names() if ObjectName.parse(name)}


def seconds_kept(job):
    return round(
        (datetime.fromisoformat(job["expires_at"]) - datetime.fromisoformat(job["finished_at"])).total_seconds()
    )


@given(st.lists(st.binary(min_size=1, max_size=40), max_size=12), st.randoms(use_true_random=False))
def test_files_come_back_whole_in_any_order(tmp_path_factory, contents, chance):
    kept = storage_in(tmp_path_factory.getbasetemp() / "round-trip")
    files = dict(zip(map(str, range(len(contents))), contents, strict=True))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(storage, "PIECE_BYTES", 32)
        patch.setattr(storage, "OBJECT_BYTES", 128)
        places = kept.write(kept.store, JOB_ID, "worker", files)
        assert parse_places({name: str(place).encode() for name, place in places.items()}) == places
        assert all(place.end <= 128 for place in places.values())
        for names in (list(files), chance.sample(list(files), len(files) // 2)):
            assert list(kept.read({name: places[name] for name in names})) == [(name, files[name]) for name in names]


@pytest.mark.parametrize("url", ["file://results", "results", "redis://:hunter2@host", "s3://key:hunter2@b", "gs://b"])
def test_a_url_that_names_no_store_is_refused_without_being_quoted(url):
    with pytest.raises(UserError, match="must be file:///") as refusal:
        parse_url(url)
    assert "hunter2" not in str(refusal.value)


def test_a_folder_is_the_same_store_however_it_is_named(tmp_path):
    folder = tmp_path / "my results"
    assert len({FolderStore(parse_url(url)).id for url in (folder.as_uri(), str(folder), f" file://{folder}/ ")}) == 1
    assert FolderStore(tmp_path / "other").id != FolderStore(folder).id


def test_a_write_that_does_not_fit_leaves_nothing(disk):
    kept = storage_in(disk)
    with pytest.raises(StoreFull):
        kept.write(kept.store, JOB_ID, "worker", dict.fromkeys("0123", bytes(30 * 2**20)))
    assert list(kept.store.names()) == [".store-id"]


def test_jobs_edits_and_deleting(deployment, kind, tiny, large, undisturbed):
    deployment.start_worker(tiny, wait=False)
    deployment.start_worker(large, rig=["--trivial"])
    client, (_, kept) = deployment.start_api(default_model="tiny").client, storage_of(deployment)
    eventually(lambda: client.get("/readyz").is_success)
    job = client.submit(**STEADY)
    assert client.pictures(job) == undisturbed
    archive = zipfile.ZipFile(io.BytesIO(client.get(job["urls"]["zip"]).content))
    assert [archive.read(name) for name in archive.namelist()] == undisturbed

    edit = client.post("/v1/edit", files={"image": file_of(NOISE)}, data={"model": "large", "strength": 0}).json()
    [picture] = client.pictures(edit)
    assert np.array_equal(png.decode(picture), NOISE)
    if kind != "redis":
        assert not deployment.redis.keys("denoised:object:*")
    assert objects_of(kept.store)
    for each in (job, edit):
        client.delete(each["urls"]["job"])
    eventually(lambda: not objects_of(kept.store))


def test_only_our_own_uncommitted_objects_are_collected(deployment, kind):
    connection, kept = storage_of(deployment)
    ours, now = connection.deployment_id, int(time.time())
    deployment.redis.hset(f"rq:job:{JOB_ID}", "execution", "current")
    orphans = [ObjectName(ours, JOB_ID, "former", now, "0" * 8), ObjectName(ours, "b" * 32, "upload", 0, "0" * 8)]
    others = [
        ObjectName(ours, JOB_ID, "current", 0, "0" * 8),  # Its worker may yet commit it.
        ObjectName(ours, "b" * 32, "upload", now, "0" * 8),
        ObjectName("ffff", JOB_ID, "former", 0, "0" * 8),  # Another deployment's.
        "holiday.png",
    ]
    for name in [*orphans, *others]:
        kept.store.put(str(name), b"x")
    [place] = kept.write(kept.store, JOB_ID, "former", {"0": b"committed"}).values()
    deployment.redis.hset(f"denoised:files:{JOB_ID}", "0", str(place))
    collector.collect_orphans(connection, kept.store)
    collector.empty_trash(connection, kept.store)
    assert set(kept.store.names()) - {".store-id"} == {place.object, *map(str, others)}
    with pytest.raises(ObjectMissing):
        list(kept.pieces(place._replace(object=str(orphans[0]))))


def test_a_crash_between_writing_and_committing(deployment, tiny, undisturbed):
    deployment.settings["lease_seconds"] = 2
    client = deployment.start_api().client
    crashing = deployment.start_worker(tiny, rig=["--fault", "uncommitted"])
    job = client.submit(**STEADY)
    assert crashing.wait(30) == 139
    [orphan] = deployment.objects()
    deployment.start_worker(tiny)
    assert client.pictures(job) == undisturbed
    deployment.start_api()  # Each collects when it starts.
    eventually(lambda: not orphan.exists())
    assert client.pictures(job) == undisturbed
    assert sum(path.stat().st_size for path in deployment.objects()) == sum(map(len, undisturbed))


def test_a_folder_that_is_away_delays_jobs(deployment, tiny, undisturbed):
    client = deployment.start_api().client
    worker = deployment.start_worker(tiny)
    earlier = client.ended(client.submit())
    away = deployment.results.rename(deployment.folder / "away")
    deployment.results.mkdir()  # As a volume that has come off leaves it.
    jobs = [client.submit(**STEADY) for _ in range(8)]
    assert "cannot be reached" in client.when(jobs[0], lambda job: job["waiting_for"])["waiting_for"]
    assert [client.get(url).status_code for url in (earlier["images"][0]["url"], earlier["urls"]["zip"])] == [503] * 2
    assert client.job(jobs[-1])["status"] == "queued" and not deployment.objects()
    late = run("api", "--port", 0, **deployment.settings)
    assert (late.returncode, "is not the folder that holds" in late.stderr) == (2, True)
    FolderStore(deployment.results)  # Nor is another store in its place taken for it.
    assert client.get(earlier["urls"]["zip"]).status_code == 503
    shutil.rmtree(deployment.results)
    away.rename(deployment.results)
    assert [client.pictures(job) for job in jobs] == [undisturbed] * 8
    assert {(job["attempts"], job["waiting_for"]) for job in map(client.job, jobs)} == {(1, None)}
    assert worker.log.read_text().count("waiting for the result store") == 1


@pytest.mark.processes
@pytest.mark.parametrize(
    ("bucket", "variables", "words"),
    [
        (BUCKET, {"AWS_SECRET_ACCESS_KEY": "hunter2"}, "answers SignatureDoesNotMatch; check"),
        ("absent", {}, "answers NoSuchBucket; check"),
        (BUCKET, {"AWS_ENDPOINT_URL": "127.0.0.1:1"}, "AWS_ENDPOINT_URL must be a whole URL"),
        (BUCKET, {"AWS_ACCESS_KEY_ID": "tester\r"}, "AWS_ACCESS_KEY_ID has a space"),
    ],
)
def test_s3_that_cannot_work_is_refused_at_the_start(s3, monkeypatch, bucket, variables, words):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=words):
        Storage(Connection(Settings(results_url=f"s3://{bucket}")))


def test_s3_that_hangs_delays_jobs(deployment, s3, tiny, undisturbed):
    deployment.settings["results_url"] = f"s3://{BUCKET}/outage"
    client = deployment.start_api().client
    deployment.start_worker(tiny, watchdog_seconds=1)
    pause(s3.process)
    job = client.submit(**STEADY)
    time.sleep(2.5)
    assert client.job(job)["status"] == "running"
    resume(s3.process)
    assert client.pictures(job) == undisturbed and client.job(job)["attempts"] == 1


def test_a_full_disk_refuses_new_jobs_and_delays_accepted_ones(disk, deployment, tiny, undisturbed):
    deployment.settings |= {"results_url": (disk / "results").as_uri(), "lease_seconds": 2}
    client = deployment.start_api().client
    worker = deployment.start_worker(tiny)
    earlier = client.ended(client.submit())
    pause(worker)
    job = client.submit(**STEADY)
    filler = fill_disk(disk)
    resume(worker)
    assert "is full" in client.when(job, lambda job: job["waiting_for"])["waiting_for"]
    refusal = eventually(lambda: (response := client.post("/v1/generate")).is_error and response)
    assert (refusal.status_code, "disk is too full" in refusal.text) == (503, True)
    assert client.delete(earlier["urls"]["job"]).status_code == 204
    eventually(lambda: len(list((disk / "results").iterdir())) == 1)
    filler.unlink()
    assert client.pictures(job) == undisturbed


def test_the_default_budget_is_half_of_the_free_disk(disk, deployment, large):
    deployment.settings["results_url"] = (disk / "results").as_uri()
    client = deployment.start_api().client
    pause(deployment.start_worker(large, rig=["--trivial"]))
    while client.post("/v1/generate").is_success:
        pass
    assert client.metric("stored_bytes") == pytest.approx(45 * 2**20, rel=0.03)


def test_a_worker_without_the_apis_store_draws_through_redis(deployment, large):
    client = deployment.start_api().client
    stranger = deployment.start_worker(large, rig=["--trivial"], results_url=str(deployment.folder / "its-own"))
    assert client.draw(steps=1) and not deployment.objects()
    assert "pictures go through Redis" in stranger.log.read_text()
    assert client.metric("redis_bytes") > 100_000
    edit = client.post("/v1/edit", files={"image": file_of(NOISE)}, data={"strength": 0}).json()
    assert "DENOISED_RESULTS_URL" in edit["waiting_for"]
    deployment.start_worker(large, rig=["--trivial"])
    assert len(client.pictures(edit)) == 1


def test_a_refused_upload_is_not_kept(deployment, large):
    client = deployment.start_api(max_queued=10).client
    deployment.start_worker(large, rig=["--trivial"])
    assert client.post("/v1/edit", files={"image": file_of(NOISE)}, data={"steps": 50}).status_code == 422
    deployment.redis.config_set("maxmemory", 1)
    assert client.post("/v1/edit", files={"image": file_of(NOISE)}, data={"steps": 2}).status_code == 503
    assert not deployment.objects()


def test_a_large_saved_state_goes_to_the_store_and_is_replaced_there(deployment, large):
    client = deployment.start_api().client
    first = deployment.start_worker(large, rig=["--trivial", "--delay", 0.1], save_seconds=0.1)
    job = client.when(client.submit(sampler="ddim", steps=60), lambda job: job["progress"]["done"] > 15)
    first.terminate()
    client.when(job, lambda job: job["status"] == "queued")
    eventually(lambda: len(deployment.objects()) == 1)
    deployment.start_worker(large, rig=["--trivial"])
    [picture] = client.pictures(job)
    assert client.metric("evaluations_total") == 60
    eventually(lambda: [path.read_bytes() for path in deployment.objects()] == [picture])


def test_nothing_goes_before_it_expires_and_a_refusal_names_its_cause(deployment, tiny):
    client = deployment.start_api(max_stored_bytes="40kB").client
    worker = deployment.start_worker(tiny)
    pause(worker)
    jobs = []
    while (response := client.post("/v1/generate", json={"n": 2})).is_success:
        jobs.append(response.json())
    assert (response.status_code, response.headers["retry-after"]) == (503, "10")
    assert "unfinished jobs reserve 3" in response.text and "wait for some to finish" in response.text
    resume(worker)
    for job in jobs:
        client.pictures(job)
        client.get(job["urls"]["zip"])
    while (response := client.post("/v1/generate", json={"n": 2}, headers={"Prefer": "wait"})).is_success:
        pass
    assert "ended jobs hold 3" in response.text and "delete some" in response.text
    assert all(client.get(job["urls"]["zip"]).is_success for job in jobs)
    for job in jobs[:2]:
        client.delete(job["urls"]["job"])
    client.submit(n=2)


def test_jobs_cannot_fill_redis_while_their_pictures_are_elsewhere(shared):
    client = shared.start_api(default_model="tiny", max_redis_bytes=1).client
    refusal = client.post("/v1/generate")
    assert (refusal.status_code, "DENOISED_MAX_REDIS_BYTES" in refusal.text) == (503, True)


def test_how_long_a_job_is_kept(client):
    def kept(headers, **fields):
        response = client.post("/v1/generate", json=fields, headers=headers)
        return seconds_kept(
            client.ended(client.get(response.headers.get("location") or response.json()["instance"]).json())
        )

    inline, day = {"Accept": "image/png"}, 24 * 3600
    assert [kept({}), kept({"Prefer": "wait"}), kept({}, keep_seconds=90)] == [day, day, 90]
    assert [kept(inline), kept(inline, keep_seconds=900), kept(inline | {"Idempotency-Key": "kept"})] == [60, 900, day]
    assert kept(inline | {"Prefer": "wait=0"}, sampler="ddpm", steps=200) == day  # It was not answered inline.
    assert "from 1 to 86400" in client.post("/v1/generate", json={"keep_seconds": day + 1}).text
