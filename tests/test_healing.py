"""Whatever is removed or damaged in Redis, no script fails, and the quotas come right."""

import asyncio
import math
import random
from contextlib import suppress

import pytest

from denoised.jobs.card import Card
from denoised.jobs.documents import document
from denoised.jobs.request import GenerateRequest
from denoised.jobs.resolving import resolve
from denoised.queue.api import ApiQueue, Caller, DamagedJob, Idempotency, Limits, NewJob, NoSuchJob, Refused
from denoised.queue.connection import Connection
from denoised.queue.sweeper import sweep
from denoised.queue.worker import ClaimLimits, Offer, Report, WorkerQueue
from denoised.results.storage import Storage
from denoised.settings import Settings

JUNK = [b"", b"junk", b"-1", b"nan", b"1e300", b"9223372036854775807", b"\xff\x00", b"[]", b"{}", b"queued", b"0.5"]
LIMITS = Limits(10**6, 10**6, 10**9, None, None, 10**9, True)
OWNERS = ["ann", "bob"]


class World:
    """The API's and a worker's side of the queue, driven by hand, so that damage falls between any two steps."""

    def __init__(self, deployment, card, chance):
        self.redis, self.card, self.chance = deployment.redis, card, chance
        self.connection = Connection(Settings(redis_url=deployment.settings["redis_url"]))
        self.connection.prepare()
        self.api, self.storage = ApiQueue(self.connection), Storage(self.connection)
        self.worker, self.offer = WorkerQueue(self.connection, "redis"), Offer([card], "fp32", 1)
        self.jobs, self.claims = [], []

    async def submit(self):
        job_id, owner = f"{self.chance.getrandbits(128):032x}", self.chance.choice(OWNERS)
        request = resolve(GenerateRequest(n=self.chance.randint(1, 3), seed=0), self.card)
        webhook = self.chance.choice([None, "{}"])
        job = NewJob(job_id, owner, request, self.card, "redis", {}, 60, Idempotency(job_id, ""), "{}", webhook)
        await self.api.submit(job, LIMITS)
        self.jobs.append((job_id, Caller(owner)))

    async def claim(self):
        self.worker.heartbeat([self.offer], self.claims)
        self.claims += self.worker.claim(self.offer, {}, ClaimLimits(1, 1, 5), busy=False)

    async def report(self):
        for claim in self.chance.sample(self.claims, min(len(self.claims), 3)):
            files = {self.chance.choice(["0", "0", "1", "2", "state:1"]): b"file"}
            report = Report(
                claim, 3, self.storage.write(self.storage.store, claim.id, claim.execution, files), {0: b"p"}
            )
            report.error, report.hand_back = self.chance.choice([(None, False)] * 4 + [("bad", False), (None, True)])
            if not self.worker.report([report], {"evaluations": 1})[0]:
                self.claims.remove(claim)

    async def use(self):
        job_id, caller = self.chance.choice(self.jobs)
        calls = [self.api.read, self.api.locate, self.api.preview, self.api.cancel, self.api.delete]
        await self.chance.choice(calls)(job_id, caller)
        await self.api.cards(), await self.api.statistics()
        for job in (await self.api.page(caller.owner, 200, None))[0]:
            document("", job).model_dump_json()

    async def sweep(self):
        self.redis.delete("denoised:audited")
        self.redis.mset({"denoised:pulse": 1, "denoised:reachable-since": 1})  # As if it had long been up.
        sweep(self.connection)

    async def damage(self):
        name, junk = self.chance.choice(sorted(self.redis.keys())), self.chance.choice(JUNK)
        kind, how = self.redis.type(name), self.chance.choice(["delete", "replace", "drop", "spoil", "spoil"])
        assert not self.script_errors()
        if how == "delete":
            self.redis.delete(name)
        elif how == "replace" or kind == b"string":
            self.redis.set(name, junk)
        elif kind == b"hash":
            field = self.chance.choice(sorted(self.redis.hkeys(name)))
            self.redis.hdel(name, field) if how == "drop" else self.redis.hset(name, field, junk)
        elif kind == b"zset":
            self.redis.zpopmin(name) if how == "drop" else self.redis.zadd(name, {junk: self.chance.choice([-1, 1])})
        elif kind == b"list":
            self.redis.lpop(name) if how == "drop" else self.redis.lpush(name, junk)
        elif kind == b"set":
            self.redis.spop(name) if how == "drop" else self.redis.sadd(name, junk)

    def script_errors(self):
        return self.redis.type("denoised:counters") == b"hash" and self.redis.hget("denoised:counters", "script_errors")

    async def settle(self):
        for _ in range(8):
            await self.sweep()
        return {name: int(amount) for name, amount in self.redis.hgetall("denoised:totals").items()}


def number(text, default):
    """A field that is missing, or holds junk that is no count or time, has its default."""
    return default if text is None or (text in JUNK and text != b"0.5") else float(text)


def unfinished_work(total, weight, expires):
    return 0 if number(expires, None) else math.ceil(math.floor(number(total, 0)) * number(weight, 1))


async def live_through_damage(world):
    await world.claim()
    await world.submit()
    steps = [world.submit, world.claim, world.report, world.use, world.sweep, world.damage, world.damage]
    for _ in range(400):
        with suppress(NoSuchJob, DamagedJob, Refused):
            await world.chance.choice(steps)()
    totals = await world.settle()
    jobs = [job for job in world.redis.hkeys("denoised:charges") if not job.startswith(b"webhook")]
    stored = [world.redis.hmget(b"rq:job:" + job, "total", "weight", "expires") for job in jobs]
    assert totals.get(b"work", 0) == sum(unfinished_work(*fields) for fields in stored)

    for job_id in world.redis.zrange("denoised:jobs", 0, -1):
        world.redis.delete(b"rq:job:" + job_id)
    assert await world.settle() == {}
    assert not world.redis.keys("denoised:files:*") and not world.script_errors()
    await world.api.redis.aclose()


@pytest.fixture(scope="module")
def card(shared):
    return Card.model_validate(shared.api.client.get("/v1/models").json()["models"][0])


@pytest.mark.parametrize("seed", range(4))
def test_random_damage_between_random_steps(deployment, card, seed):
    deployment.redis.config_set("appendfsync", "no")
    asyncio.run(live_through_damage(World(deployment, card, random.Random(seed))))


def test_the_totals_are_right_while_a_recount_is_under_way(deployment, card):
    async def churn(world):
        await world.claim()
        for _ in range(350):
            await world.submit()
        deployment.redis.delete("denoised:totals")
        for turn in range(24):
            for step in [world.sweep, world.claim, world.report, *[world.submit, world.use] * 2]:
                with suppress(NoSuchJob):
                    await step()
            if turn >= 4:
                jobs = [job for owner in OWNERS for job in (await world.api.page(owner, 1000, None))[0]]
                assert int(deployment.redis.hget("denoised:totals", "work")) == sum(
                    j.total for j in jobs if not j.ended
                )
        await world.api.redis.aclose()

    deployment.redis.config_set("appendfsync", "no")
    asyncio.run(churn(World(deployment, card, random.Random(0))))
