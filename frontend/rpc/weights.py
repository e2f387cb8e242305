"""Serves the client library's calls about a model's weights."""

from headrace.errors import InvalidRequestError
from headrace.frontend.served_models import ServedModels
from headrace.frontend.weight_updates import Options
from headrace.ipc.client_messages import UpdateWeights, WeightCall, WeightState


async def serve_weights(models: ServedModels, message: WeightCall) -> WeightState:
    if (weights := models.choose(message.model).weights) is None:
        raise InvalidRequestError(
            "to update weights, start the server with --enable-control-routes"
        )
    if isinstance(message, UpdateWeights):
        options = Options(message.version, message.keep_cache)
        if message.group is None:
            version = await weights.from_folder(message.folder, options)
        else:
            version = await weights.from_trainer(message.group, message.tensors, options)
        return WeightState(message.call, version, weights.workers)
    return WeightState(message.call, weights.version, weights.workers)
