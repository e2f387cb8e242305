"""Lists the routes of pooling models, under the paths that vLLM and Cohere give them."""

from functools import partial

from starlette.routing import Route

from headrace.frontend.api.endpoint import ModelEndpoint, ModelHandler
from headrace.frontend.api.pooling.cohere import cohere_embed
from headrace.frontend.api.pooling.embeddings import classify, create_embeddings
from headrace.frontend.api.pooling.scores import rerank, score
from headrace.frontend.served_models import ServedModels
from headrace.pooling import MODEL_TASKS, PoolingTask

_ROUTES: list[tuple[tuple[str, ...], ModelHandler, PoolingTask]] = [
    (("/v1/embeddings",), create_embeddings, "embed"),
    (("/v1/embed",), cohere_embed, "embed"),
    (("/v2/embed",), partial(cohere_embed, is_v2=True), "embed"),
    (("/rerank", "/v1/rerank", "/v2/rerank"), rerank, "rerank"),
    (("/score", "/v1/score"), score, "score"),
    (("/classify",), classify, "classify"),
]


def pooling_routes(models: ServedModels) -> list[Route]:
    return [
        Route(path, ModelEndpoint(models, MODEL_TASKS[task], handler))
        for paths, handler, task in _ROUTES
        for path in paths
    ]
