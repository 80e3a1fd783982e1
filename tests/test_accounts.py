"""Jobs, quotas and usage belong to an account, which outlives its keys."""

import pytest

from denoised.app.accounts import accounts_of_keys, owner_of_key, parse_accounts
from denoised.errors import UserError
from tests.deployment import Client, eventually, pause, run

TWO = """
[accounts.shop]
keys = ["old-secret", "spare-secret"]
max_queued = 100

[accounts.lab]
keys = ["lab-secret"]
max_stored_bytes = "10 kB"
sees_all_usage = true
"""


@pytest.fixture
def file(deployment):
    path = deployment.folder / "accounts.toml"
    path.write_text(TWO)
    deployment.settings |= {"accounts_file": path, "lease_seconds": 2}
    return path


def test_a_file_as_people_save_it():
    clean = parse_accounts(TWO.encode(), {})
    saved = TWO.replace("\n", "\r\n").replace('["lab-secret"]', '" lab-secret "').replace('"10 kB"', "10_000")
    assert parse_accounts(saved.encode("utf-8-sig"), {}) == clean
    assert clean["old-secret"] is clean["spare-secret"] and clean["lab-secret"].max_stored_bytes == 10_000


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"", r"\[accounts.shop\]"),
        (b'[shop]\nkeys = ["secret"]', r"\[accounts.shop\]"),
        (b"[accounts.shop]\nkeys = [secret]", "not TOML.*line 2"),
        (TWO.encode("utf-16"), "not UTF-8"),
        (b'[accounts.shop]\nkey = "secret"', "needs keys to be a list.*'key', which is not one of"),
        (b'[accounts.shop]\nkeys = ["a secret"]', "no spaces"),
        (b'[accounts.shop]\nkeys = [""]', "needs keys"),
        (b'[accounts.shop.com]\nkeys = ["secret"]', "a dot needs quotes"),
        (b'[accounts]\nshop = "secret"', "account shop"),
        (b'[accounts."a/b"]\nkeys = []', "needs a name"),
        (b"[accounts.local]\nkeys = []", "another name"),
        (b'[accounts.a]\nkeys = ["secret"]\n[accounts.b]\nkeys = ["secret"]', "also in account a"),
        (b'[accounts.a]\nkeys = ["listed-secret"]', "also in DENOISED_API_KEYS"),
    ],
)
def test_a_bad_file_names_its_fault_and_no_key(contents, words):
    with pytest.raises(UserError, match=words) as refusal:
        parse_accounts(contents, accounts_of_keys(["listed-secret"]))
    assert "secret" not in str(refusal.value)


@pytest.mark.processes
def test_a_missing_file_stops_the_start(tmp_path):
    result = run("api", "--port", 0, accounts_file=tmp_path / "absent.toml")
    assert (result.returncode, "absent.toml: No such file" in result.stderr) == (2, True)


def test_a_key_is_replaced_and_a_broken_edit_changes_nothing(deployment, file, tiny):
    deployment.start_worker(tiny)
    api = deployment.start_api(key="old-secret")
    old, new, stranger = (Client(api.client.base_url, key) for key in ("old-secret", "new-secret", None))
    job = old.ended(old.post("/v1/generate", headers={"Idempotency-Key": "k"}).json())
    file.write_text(TWO.replace("old-secret", "new-secret"))
    eventually(lambda: old.get("/v1/jobs").status_code == 401)
    assert (
        new.get("/v1/jobs").json()["jobs"]
        == [job]
        == [new.post("/v1/generate", headers={"Idempotency-Key": "k"}).json()]
    )

    for spoil, words in [(lambda: file.write_text("[accounts"), "not TOML"), (file.unlink, "No such file")]:
        spoil()
        deployment.await_log(api, words, 10)
        assert [client.get("/v1/jobs").status_code for client in (new, old, stranger)] == [200, 401, 401]
    assert api.log.read_text().count("not TOML") == 1 and "secret" not in deployment.logs()
    assert new.delete(job["urls"]["job"]).status_code == 204


def test_limits_and_usage_belong_to_the_account(deployment, file, tiny):
    worker, url = deployment.start_worker(tiny), deployment.start_api(api_keys="own").client.base_url
    shop, spare, lab, own = (Client(url, key) for key in ("old-secret", "spare-secret", "lab-secret", "own"))
    shop.draw(n=2, steps=5), spare.draw(steps=5), own.draw()
    assert [shop.metric(f"account_{name}_total", account="shop") for name in ("images", "evaluations")] == [3, 15]
    assert lab.metric("account_jobs_total", account="shop", status="succeeded") == 2
    assert own.metric("account_images_total", account=f"key-{owner_of_key('own')[:4]}") == 1
    assert 'account="lab"' not in shop.get("/metrics").text

    pause(worker)
    shop.submit(steps=60)
    assert [client.post("/v1/generate", json={"steps": 60}).status_code for client in (spare, lab)] == [429, 202]
    assert [lab.post("/v1/generate").status_code for _ in range(2)] == [202, 429]
    assert lab.metric("account_queued_evaluations", account="shop") == 60
    assert len([name for name in deployment.redis.smembers("rq:queues") if name.endswith(b":shop")]) == 1


def test_a_key_that_moves_into_the_file_brings_its_jobs(deployment, tiny):
    deployment.start_worker(tiny)
    before = deployment.start_api(key="old-secret", api_keys="old-secret").client
    job = before.ended(before.post("/v1/generate", headers={"Idempotency-Key": "k"}).json())
    (deployment.folder / "accounts.toml").write_text(TWO)
    after = deployment.start_api(key="spare-secret", accounts_file=deployment.folder / "accounts.toml").client
    eventually(lambda: after.get("/v1/jobs").json()["jobs"] == [job])
    assert after.post("/v1/generate", headers={"Idempotency-Key": "k"}).json() == job
    assert after.metric("account_stored_bytes", account="shop") == after.metric("stored_bytes") > 0
