"""Nobody gets in who should not."""

import pytest

from tests.deployment import Client, run

ALICE, BOB, ORIGIN = "alices-secret-key", "bobs-secret-key", "https://app.example"


@pytest.fixture(scope="module")
def keyed(shared):
    return shared.start_api(key=ALICE, api_keys=f"{ALICE}, {BOB}", cors_origins=ORIGIN + "/")


def test_a_key_is_needed(keyed):
    for key in (None, "wrong"):
        stranger = Client(keyed.client.base_url, key)
        for method, path in [
            ("POST", "/v1/generate"),
            ("POST", "/v1/edit"),
            ("GET", "/v1/jobs"),
            ("GET", "/metrics"),
        ]:
            response = stranger.request(method, path)
            assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
        assert [stranger.get(path).status_code for path in ("/healthz", "/readyz", "/", "/v1/models")] == [200] * 3 + [
            401
        ]


def test_a_job_belongs_to_its_key(keyed):
    headers = {"Idempotency-Key": "same"}
    job = keyed.client.ended(keyed.client.post("/v1/generate", headers=headers).json())
    bob, path = Client(keyed.client.base_url, BOB), f"/v1/jobs/{job['id']}"
    for suffix in ("", "/events", "/preview.png", "/grid.png", "/images.zip", "/images/0.png"):
        assert bob.get(path + suffix).status_code == 404
    assert bob.post(f"{path}/cancel").status_code == bob.delete(path).status_code == 404
    assert bob.get("/v1/jobs").json()["jobs"] == []
    assert bob.post("/v1/generate", headers=headers).json()["id"] != job["id"]


def test_a_token_reads_its_job_alone_and_secrets_are_not_kept(keyed, shared):
    job, other = keyed.client.ended(keyed.client.submit()), keyed.client.submit()
    anyone, token = Client(keyed.client.base_url), job["urls"]["job"].partition("?")[2]
    assert {anyone.get(url).status_code for url in [*job["urls"].values(), job["images"][0]["url"]]} == {200}
    assert anyone.get(f"/v1/jobs/{other['id']}?{token}").status_code == 404
    assert anyone.delete(job["urls"]["job"]).status_code == anyone.get(f"/v1/jobs?{token}").status_code == 401
    assert job["id"] in shared.logs() and ALICE not in shared.logs() and token.partition("=")[2] not in shared.logs()
    on_disk = b"".join(path.read_bytes() for path in shared.folder.rglob("*.aof"))
    assert job["id"].encode() in on_disk and ALICE.encode() not in on_disk


def test_without_keys_only_this_machines_own_pages_get_in(client):
    def status(**headers):
        return client.get("/v1/models", headers=headers).status_code

    assert [status(Host=host) for host in ("localhost:1", "[::1]:80", "127.0.0.1")] == [200] * 3
    assert [status(Host=host) for host in ("evil.example", "localhost.evil.example", "127.0.0.1.evil:80")] == [403] * 3
    assert [status(Origin=origin) for origin in (ORIGIN, "null", "http://127.0.0.1:1")] == [403] * 3
    assert status(Origin=str(client.base_url).rstrip("/")) == 200


@pytest.mark.parametrize("command", ["api", "serve"])
@pytest.mark.processes
def test_without_keys_another_address_is_refused(command):
    result = run(command, "--host", "0.0.0.0")
    assert (result.returncode, "DENOISED_API_KEYS" in result.stderr) == (2, True)


def test_only_listed_origins_may_read_answers(keyed):
    def allowed(origin):
        headers = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        return keyed.client.options("/v1/generate", headers=headers).headers.get("access-control-allow-origin")

    assert (allowed(ORIGIN), allowed("https://other.example")) == (ORIGIN, None)
