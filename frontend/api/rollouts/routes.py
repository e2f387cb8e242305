"""Lists the token routes, and handles the GET routes with which trainers inspect a server.

Each of those answers in the shape of the engine whose route it is, with the fields that trainers
and SGLang's router read. None shows a secret.
"""

from starlette.responses import Response
from starlette.routing import Route

from headrace.frontend.api.endpoint import Endpoint, HttpRequest, ModelEndpoint
from headrace.frontend.api.replies import json_reply
from headrace.frontend.api.rollouts.sglang_generate import generate
from headrace.frontend.api.rollouts.vllm_generate import generate_tokens
from headrace.frontend.input_processor import InputProcessor
from headrace.frontend.served_models import GENERATE, ServedModels


def rollout_routes(models: ServedModels) -> list[Route]:
    def chosen(request: HttpRequest) -> InputProcessor:
        return models.choose(request.query.get("model"), GENERATE)

    async def server_info(request: HttpRequest) -> Response:
        return json_reply(_describe(chosen(request)))

    async def loads(request: HttpRequest) -> Response:
        counts = [
            {"dp_rank": rank, "num_running_reqs": stats.running, "num_waiting_reqs": stats.waiting}
            for rank, stats in enumerate(await chosen(request).engine.stats())
            if stats
        ]
        return json_reply({"loads": counts})

    info_paths = "/server_info", "/get_server_info", "/model_info", "/get_model_info"
    return [
        Route("/inference/v1/generate", ModelEndpoint(models, GENERATE, generate_tokens)),
        Route("/generate", ModelEndpoint(models, GENERATE, generate)),
        Route("/v1/loads", Endpoint({"GET": loads})),
        *(Route(path, Endpoint({"GET": server_info})) for path in info_paths),
    ]


def _describe(processor: InputProcessor) -> dict[str, object]:
    """Returns SGLang's fields, with vLLM's under `vllm_config`."""
    config, info = processor.config, processor.engine.info
    tensor_parallel, data_parallel = config.tensor_parallel_size, config.data_parallel_size
    adapters = {"max_loras": config.max_loras, "max_lora_rank": config.max_lora_rank}
    return {
        "model_path": config.model,
        "served_model_name": processor.catalog.base,
        "is_generation": True,
        "context_length": info.max_model_len,
        "tp_size": tensor_parallel,
        "dp_size": data_parallel,
        "num_gpus": tensor_parallel * data_parallel,
        "vllm_config": {
            "model_config": {
                "model": config.model,
                "dtype": f"torch.{info.dtype}",
                "max_model_len": info.max_model_len,
                "quantization": config.quantization,
                "logprobs_mode": config.logprobs_mode,
                "return_sampling_mask": False,
            },
            "parallel_config": {
                "tensor_parallel_size": tensor_parallel,
                "data_parallel_size": data_parallel,
            },
            "lora_config": adapters if config.max_loras else None,
            "weight_transfer_config": None,
        },
    }
