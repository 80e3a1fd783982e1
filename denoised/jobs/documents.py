"""A job as JSON, with its URLs."""

from denoised.jobs.job import DRAWN, WITHHELD, Job, StoredJob
from denoised.pictures import png


def job_url(root_path: str, job: StoredJob) -> str:
    return f"{root_path}/v1/jobs/{job.id}"


def document(root_path: str, job: StoredJob) -> Job:
    url, token = job_url(root_path, job), f"?token={job.token}"
    links = {
        "job": "",
        "events": "/events",
        "preview": "/preview.png",
        "grid": "/grid.png",
        "zip": "/images.zip",
    }
    fraction = job.done / job.total if job.total else job.status == "succeeded"
    return Job.model_validate(
        {
            "id": job.id,
            "status": job.status,
            "request": job.request,
            "progress": {"done": job.done, "total": job.total, "fraction": round(fraction, 4)},
            "queue_position": job.position,
            "eta_seconds": job.eta and round(job.eta, 2),
            "waiting_for": job.waiting_for,
            "attempts": job.attempts,
            "images": [
                {"index": i, "seed": job.seed_of(i), "url": f"{url}/images/{i}.png{token}"}
                for i, ready in enumerate(job.ready)
                if ready == DRAWN
            ],
            "withheld": [i for i, ready in enumerate(job.ready) if ready == WITHHELD],
            "seeds": [job.seed_of(i) for i in range(len(job.ready))],
            "grid_columns": png.columns_for(len(job.ready)),
            "urls": {name: url + path + token for name, path in links.items()},
            "metadata": job.metadata,
            "webhook": job.webhook,
            "error": job.error or None,
            "created_at": job.created,
            "started_at": job.started,
            "finished_at": job.ended,
            "expires_at": job.expires,
        }
    )
