"""What is served, and whether it is well."""

from fastapi import APIRouter, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel

from denoised.app import metrics
from denoised.app.problems import Problem, documented
from denoised.app.service import service_of
from denoised.jobs.card import Card, earlier_versions

router = APIRouter(tags=["Service"], responses=documented())


class Models(BaseModel):
    models: list[Card]


class Health(BaseModel):
    status: str


@router.get("/v1/models")
async def list_models(request: Request) -> Models:
    """Each model's current version, the default model first; and older versions while workers serve them."""
    service = service_of(request)
    service.access.account(request)
    cards = await service.cards()
    current = {card.name: card for card in reversed(cards)}
    earlier = earlier_versions(cards)
    shown = [card for card in cards if (card.workers and card.version not in earlier) or card is current[card.name]]
    return Models(models=sorted(shown, key=lambda card: card.name != service.default_model))


@router.get("/healthz")
async def is_alive() -> Health:
    return Health(status="alive")


@router.get("/readyz")
async def is_ready(request: Request) -> Health:
    """200 once a worker can serve the default model."""
    service = service_of(request)
    if not any(card.workers and service.default_model in (None, card.name) for card in await service.cards()):
        raise Problem(503, "no worker is serving yet", retry_after=2)
    return Health(status="ready")


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def read_metrics(request: Request) -> Response:
    """Prometheus metrics of the whole deployment, with the usage of the accounts that the caller may see."""
    service = service_of(request)
    account = service.access.account(request)
    visible = service.access.accounts if account.sees_all_usage else [account]
    earlier = earlier_versions(await service.cards())
    return Response(metrics.render(await service.queue.statistics(), earlier, visible), media_type=CONTENT_TYPE_LATEST)
