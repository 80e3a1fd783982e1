"""Bring the data in Redis to today's format. It can be interrupted, and run by several processes at once."""

from redis import Redis
from redis.commands.core import Script

from denoised.queue import layout, scripts

_JOB_PREFIX = "rq:job:"
_JOBS_AT_ONCE = 50


def upgrade(redis: Redis, script: Script, deployment_id: str) -> None:
    with redis.pipeline(transaction=False) as pipeline:
        for key in redis.scan_iter(f"{_JOB_PREFIX}*", count=1000, _type="hash"):
            job_id = key.decode(errors="replace").removeprefix(_JOB_PREFIX)
            arguments = scripts.arguments(id=job_id, deployment_id=deployment_id, payload=layout.DRAWING_PAYLOAD)
            script(args=[arguments], client=pipeline)
            if len(pipeline) >= _JOBS_AT_ONCE:
                pipeline.execute()
        script(args=[scripts.arguments(format_key=layout.FORMAT_KEY)], client=pipeline)
        pipeline.execute()
