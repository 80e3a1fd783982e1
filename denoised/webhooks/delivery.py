"""One attempt to deliver a webhook: the function that RQ calls, and calls again if it raises."""

import logging
import time
from functools import cache
from http import HTTPStatus
from importlib.metadata import version

import httpx

from denoised.errors import UserError
from denoised.jobs.documents import document
from denoised.jobs.job import StoredJob
from denoised.jobs.webhook_target import Target, check_url, receiver_of
from denoised.queue.connection import Connection
from denoised.queue.deliveries import Attempt, AttemptFailed, TooSlow
from denoised.settings import read_settings
from denoised.webhooks.signing import key_of, signed_headers

log = logging.getLogger(__name__)

ANSWER_SECONDS = 10
_FATES = {"pending": "will be tried again", "failed": "has failed for good"}


@cache
def _connection() -> Connection:
    return Connection(read_settings())


@cache
def client() -> httpx.Client:
    return httpx.Client(timeout=ANSWER_SECONDS, headers={"User-Agent": f"denoised/{version('denoised')}"})


def deliver(delivery_id: str, target: str, job: str) -> None:
    settings = _connection().settings
    destination, stored = Target.model_validate_json(target), StoredJob.model_validate_json(job)
    url = httpx.URL(destination.url)
    attempt = Attempt(_connection(), stored.id, delivery_id, receiver_of(url), url.path)
    if attempt.pass_on_if_slow():
        return
    body = document(destination.root_path, stored).model_dump_json().encode()
    headers = signed_headers(key_of(settings.webhook_secret), delivery_id, int(time.time()), body)
    began, status, error = time.monotonic(), None, None
    try:
        status = _post(check_url(destination.url, settings.webhook_hosts), body, headers)  # The list may have changed.
        if not httpx.codes.is_success(status):
            error = f"it answered {status}" + (", and redirects are not followed" if 300 <= status < 400 else "")
    except UserError as refusal:
        error = str(refusal)
    except httpx.TimeoutException, TooSlow:
        error = "it did not answer in time"
    except httpx.HTTPError as failure:
        error = f"it could not be reached ({failure if isinstance(failure, httpx.ConnectError) else 'a bad answer'})"
    outcome = attempt.record(error, time.monotonic() - began, is_final=status == HTTPStatus.GONE)
    if error:
        log.warning("the webhook of job %s to %r %s: %s", stored.id, receiver_of(url), _FATES[outcome], error)
        raise AttemptFailed(error)


def _post(url: httpx.URL, body: bytes, headers: dict[str, str]) -> int:
    """The answer's body is not read, as it may be endless."""
    client().cookies.clear()  # One caller's receiver may share a host with another's.
    with client().stream("POST", url, content=body, headers=headers | {"Content-Type": "application/json"}) as answer:
        return answer.status_code
