"""A job as JSON, with its URLs."""

from fastapi import Request
from fastapi.responses import Response

from denoised.jobs.job import Job, Record


def job_url(request: Request, record: Record) -> str:
    return f"{request.app.root_path}/v1/jobs/{record.id}"


def document(request: Request, record: Record) -> Job:
    url, token = job_url(request, record), f"?token={record.token}"
    links = {
        "job": "",
        "events": "/events",
        "preview": "/preview.png",
        "grid": "/grid.png",
        "zip": "/images.zip",
    }
    fraction = record.done / record.total if record.total else record.status == "succeeded"
    return Job.model_validate(
        {
            "id": record.id,
            "status": record.status,
            "request": record.order,
            "progress": {"done": record.done, "total": record.total, "fraction": round(fraction, 4)},
            "queue_position": record.position,
            "eta_seconds": record.eta and round(record.eta, 2),
            "attempts": record.attempts,
            "images": [
                {"index": i, "seed": record.seed_of(i), "url": f"{url}/images/{i}.png{token}"}
                for i, ready in enumerate(record.ready)
                if ready == "1"
            ],
            "urls": {name: url + path + token for name, path in links.items()},
            "error": record.error or None,
            "created_at": record.created,
            "started_at": record.started,
            "finished_at": record.ended,
            "expires_at": record.expires,
        }
    )


def job_response(request: Request, record: Record, status: int = 200) -> Response:
    headers = {"Cache-Control": "no-store"}
    return Response(document(request, record).model_dump_json(), status, headers, "application/json")
