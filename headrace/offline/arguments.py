"""Turns the keywords of vLLM's `LLM` into a server's configuration.

They are judged by the same tables as the flags of `vllm serve`, and so are vLLM's variables.
"""

import os
import secrets
from collections.abc import Mapping
from typing import Any

from headrace.config.findings import Findings
from headrace.config.flags import parse_flags
from headrace.config.server_config import ServerConfig
from headrace.config.vllm.translation import translate_variables


def read_arguments(arguments: Mapping[str, Any]) -> ServerConfig:
    """Returns the configuration, or raises one `StartupError` that names every problem."""
    given = {name: value for name, value in arguments.items() if value not in (None, "")}
    if isinstance(given.get("hf_token"), bool):  # True asks for the saved token, as is the default.
        del given["hf_token"]
    if "dtype" in given:  # It may be one of torch's.
        given["dtype"] = str(given["dtype"]).removeprefix("torch.")
    findings = Findings()
    own = {
        "port": 0,
        # The HTTP port can change the weights, so other users of the machine must not reach it.
        "api_key": [secrets.token_hex(16)],
        "enable_control_routes": True,
        "enable_sleep_mode": False,  # As in vLLM. All memory then comes from torch's allocator.
        "allow_runtime_lora_updating": bool(given.get("enable_lora")),
    }
    seed = {} if "seed" in arguments else {"seed": 0}
    flags = translate_variables(os.environ, given, findings) | own | seed | given
    return parse_flags(flags, findings)
