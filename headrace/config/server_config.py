"""Defines every flag of `headrace serve` and `launch`, as a field of `ServerConfig`.

A field's type gives the flag's choices, its `Meta` gives the range, and its `Flag` gives the help.
The command line, the error messages and docs/flags.md are generated from these. To add a flag, add
a field and run scripts/write_flags_page.py.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct, field

from headrace.config.limits import BLOCK_SIZE, MAX_DRAFTS
from headrace.config.reply_formats import ReasoningParser, ToolCallParser

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
KEY_VARIABLE = "HEADRACE_API_KEY"
KEY_VARIABLES = (KEY_VARIABLE, "VLLM_API_KEY")  # The commands take the first that is set.
_MAX_FROZEN_SECONDS = 15.0
_SECONDS_PER_DAY = 86400
_DEFAULT_IMAGE_LIMIT = 999

Name = Annotated[str, Meta(min_length=1)]
Key = Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
Host = Annotated[str, Meta(pattern=r"\A([\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*)\Z")]
Positive = Annotated[int, Meta(ge=1)]
Dtype = Literal["bfloat16", "float16", "float32"]
Rounding = Literal["int4", "int8", "fp8"]
Quantization = Literal[
    Rounding, "auto-round", "awq", "compressed-tensors", "gptq", "modelopt", "moe_wna16", "mxfp4"
]
LogprobsMode = Literal["raw_logprobs", "processed_logprobs"]
Scope = Literal["server", "all", "first"]


class Group(StrEnum):
    """The headings under which `--help` and docs/flags.md list the flags, in this order."""

    MODEL = "Model and device"
    NETWORK = "Network and access"
    MEMORY = "Memory and batching"
    REPLIES = "Chat and replies"
    IMAGES = "Images"
    LORA = "LoRA adapters"
    SPECULATION = "Speculative decoding"
    TRAINING = "Training"
    RELIABILITY = "Reliability"
    PARALLELISM = "Parallelism"


class Flag(Struct, frozen=True):
    """Describes a field of `ServerConfig` to users. Each text may hold Markdown `code`."""

    group: Group
    help: str
    default: str | None = None
    """The default in words, for a flag whose default value does not explain itself."""
    accepts: str | None = None
    """The valid values in words, for a flag whose type and range do not tell them."""
    docs: str | None = None
    """The page in docs/ that says more, with an optional anchor."""
    aliases: tuple[tuple[str | int, str | None], ...] = ()
    """Other spellings of some values, as (alias, value) pairs."""
    advice: str | None = None
    """What the error for a bad value adds to what the flag accepts."""
    short: str | None = None
    """A short form of the flag, such as `-tp`."""
    envvars: tuple[str, ...] = ()
    """The variables that stand in for the flag, of which the first wins. `launch` ignores them."""
    metavar: str | None = None
    """What stands for the value in `--help`."""
    several: bool = False
    """Whether several values may follow the flag on the command line."""
    secret: bool = False
    """Whether the value must stay out of messages."""
    scope: Scope = "first"
    """With several models, whether the flag belongs to the server, is a default for all models,
    or reaches only the first. Every flag in the network's group belongs to the server.
    """


class ServerConfig(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The server's flags, which the launcher sends to every process.

    None usually leaves the choice of a value to the process that knows the model and the device.
    """

    model: Annotated[
        str, Flag(Group.MODEL, "A Hugging Face model name or a local folder.", docs="models.md")
    ] = DEFAULT_MODEL
    models: Annotated[
        list["ServerConfig"],
        Flag(
            Group.MODEL,
            "Several models, each with its own flags, in place of `MODEL`. It is usually a list "
            "in the `--config` file.",
            accepts="a JSON list of names, or of objects with a `model` and its flags",
            metavar="JSON",
            scope="server",
        ),
    ] = []
    served_model_name: Annotated[
        Name | Annotated[list[Name], Meta(min_length=1)] | None,
        Flag(
            Group.MODEL,
            "The model's name in the HTTP API. Requests may use any of several names, and replies "
            "use the first.",
            default="`MODEL`",
            accepts="one or more names, none of them empty",
            metavar="NAME...",
            several=True,
        ),
    ] = None
    revision: Annotated[
        str | None,
        Flag(Group.MODEL, "The model's branch, tag or commit on Hugging Face.", default="`main`"),
    ] = None
    tokenizer: Annotated[
        str | None,
        Flag(
            Group.MODEL,
            "A Hugging Face name or a folder that has the tokenizer and the chat template.",
            default="`MODEL`",
        ),
    ] = None
    tokenizer_revision: Annotated[
        str | None,
        Flag(
            Group.MODEL,
            "The tokenizer's branch, tag or commit.",
            default="`--revision` for the model's own tokenizer, and otherwise `main`",
        ),
    ] = None
    hf_overrides: Annotated[
        dict[str, Any],
        Flag(
            Group.MODEL,
            "Settings that replace those in the model's config.json.",
            accepts="a JSON object",
            metavar="JSON",
            docs="serving.md#changing-a-models-settings",
        ),
    ] = {}
    runner: Annotated[
        Literal["auto", "generate", "pooling"],
        Flag(
            Group.MODEL,
            "Whether the model generates text, or pools each text into an embedding or scores. "
            "`auto` reads that from the model's folder.",
            docs="models.md#pooling-models",
        ),
    ] = "auto"
    convert: Annotated[
        Literal["auto", "none", "embed", "classify"],
        Flag(
            Group.MODEL,
            "The task of a pooling model. `classify` makes a language model score by its logits "
            "for `yes` and `no`. `auto` and `none` read the task from the model's folder.",
        ),
    ] = "auto"
    pooler_config: Annotated[
        dict[str, Any],
        Flag(
            Group.MODEL,
            'Settings that replace a pooling model\'s own, such as `{"pooling_type": "MEAN"}`.',
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = {}
    hf_token: Annotated[
        str | None,
        Flag(
            Group.MODEL,
            "The token for Hugging Face.",
            default="`$HF_TOKEN`, or the one that `hf auth login` saved",
            aliases=(("", None), ("true", None)),
            secret=True,
            scope="all",
        ),
    ] = None
    download_dir: Annotated[
        str | None,
        Flag(
            Group.MODEL,
            "The folder that downloads are cached in.",
            default="Hugging Face's",
            scope="all",
        ),
    ] = None
    device: Annotated[
        str,
        Meta(pattern=r"^(auto|cpu|cuda(:\d+)?)$"),
        Flag(
            Group.MODEL,
            "Where the model runs. `auto` is the GPU if there is one.",
            accepts="`auto`, `cpu`, `cuda` or `cuda:N`",
            scope="all",
        ),
    ] = "auto"
    dtype: Annotated[
        Literal["auto"] | Dtype,
        Flag(
            Group.MODEL,
            "The data type of weights and activations. `auto` is bfloat16, or float16 for a "
            "float16 checkpoint on a GPU, unless that is a quantized Gemma 2, Gemma 3 or "
            "Granite. For an encoder it is float32 on a CPU, and mostly float16 on a GPU. "
            "On a CPU, float16 runs in plain torch and is slow.",
            aliases=(("half", "float16"), ("float", "float32")),
            scope="all",
        ),
    ] = "auto"
    quantization: Annotated[
        Quantization | None,
        Flag(
            Group.MODEL,
            "`int4`, `int8` and `fp8` round each weight matrix as it loads; `int8` is only for a "
            "CPU. A quantized checkpoint needs no flag. The other values only check its format.",
            short="-q",
            aliases=(
                ("auto_awq", "awq"),
                ("auto_gptq", "gptq"),
                ("awq_marlin", "awq"),
                ("gptq_marlin", "gptq"),
                ("gpt_oss_mxfp4", "mxfp4"),
                ("inc", "auto-round"),
                ("modelopt_fp4", "modelopt"),
                ("modelopt_mixed", "modelopt"),
            ),
            advice="A quantized checkpoint needs no flag",
            docs="quantization.md",
        ),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Flag(
            Group.MODEL,
            "The number of threads for the CPU kernels.",
            default="the CPUs that affinity and the cgroup quota allow, split between workers",
            scope="all",
        ),
    ] = None
    trust_remote_code: Annotated[
        bool, Flag(Group.MODEL, "Lets the model's tokenizer run its own Python code.", scope="all")
    ] = False

    host: Annotated[
        str,
        Flag(
            Group.NETWORK,
            "The address that the HTTP server listens on. Without `--api-key`, any address but "
            "loopback logs a warning.",
        ),
    ] = "127.0.0.1"
    port: Annotated[
        int,
        Meta(ge=0, le=65535),
        Flag(
            Group.NETWORK, "The HTTP port. `0` takes a free port, which is the default of `launch`."
        ),
    ] = 8000
    socket: Annotated[
        str | None,
        Flag(
            Group.NETWORK,
            "The address for the Python client: a path, `ipc://PATH` or `tcp://HOST:PORT`. TCP "
            "needs `--api-key`.",
            default="the socket where `Client()` looks; a private one under `launch`",
            docs="serving.md#sockets",
        ),
    ] = None
    api_key: Annotated[
        Key | Annotated[list[Key], Meta(min_length=1)] | None,
        Flag(
            Group.NETWORK,
            "The key that HTTP and TCP clients must present. Given several, HTTP takes any of "
            "them, and TCP the first.",
            accepts="printable ASCII with no spaces",
            envvars=KEY_VARIABLES,
            metavar="KEY...",
            several=True,
            secret=True,
            docs="reliability.md#access",
        ),
    ] = None
    allowed_origins: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The origins whose web pages may call the server (CORS).",
            accepts='a JSON list, such as `["https://app.example"]` or `["*"]`',
            metavar="JSON",
        ),
    ] = []
    allowed_methods: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The HTTP methods that those pages may use.",
            default="all",
            accepts="a JSON list",
            metavar="JSON",
        ),
    ] = field(default_factory=lambda: ["*"])
    allowed_headers: Annotated[
        list[Name],
        Flag(
            Group.NETWORK,
            "The request headers that those pages may send.",
            default="all",
            accepts="a JSON list",
            metavar="JSON",
        ),
    ] = field(default_factory=lambda: ["*"])
    allow_credentials: Annotated[
        bool, Flag(Group.NETWORK, "Lets those pages send cookies and other credentials.")
    ] = False
    ssl_certfile: Annotated[
        str | None,
        Flag(Group.NETWORK, "A PEM file with the server's certificate chain. It turns HTTPS on."),
    ] = None
    ssl_keyfile: Annotated[
        str | None,
        Flag(
            Group.NETWORK,
            "A PEM file with the certificate's private key.",
            default="the key in `--ssl-certfile`",
        ),
    ] = None
    ssl_ca_certs: Annotated[
        str | None,
        Flag(Group.NETWORK, "A PEM file with the authorities that sign clients' certificates."),
    ] = None
    ssl_cert_reqs: Annotated[
        int,
        Meta(ge=0, le=2),
        Flag(
            Group.NETWORK,
            "Whether a client's certificate is ignored (`0`), optional (`1`) or required (`2`).",
        ),
    ] = 0
    ssl_ciphers: Annotated[
        str | None,
        Flag(Group.NETWORK, "OpenSSL's list of the ciphers for TLS 1.2.", default="Python's"),
    ] = None
    access_log: Annotated[bool, Flag(Group.NETWORK, "Logs one line for each HTTP request.")] = False
    disable_access_log_for_endpoints: Annotated[
        str | None,
        Flag(Group.NETWORK, "The paths that the access log leaves out, as in `/health,/metrics`."),
    ] = None

    max_model_len: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Flag(
            Group.MEMORY,
            "The most tokens in a prompt and its reply together. It cannot exceed the model's "
            "context length. `auto` and `-1` are the default.",
            aliases=(("auto", None), (-1, None)),
            default="the model's context length, or as much of it as the KV cache holds",
        ),
    ] = None
    max_num_seqs: Annotated[
        int,
        Meta(ge=1, le=2048),
        Flag(
            Group.MEMORY,
            "The most requests in one step. It is lowered to `--max-num-batched-tokens` if that "
            "is smaller.",
        ),
    ] = 256
    max_num_batched_tokens: Annotated[
        Positive | None,
        Flag(
            Group.MEMORY,
            "The most tokens in one step. A longer prompt is prefilled in chunks.",
            default="8192 on a GPU, or 16384 for an encoder. On a CPU, 32 for each thread, from 64 "
            "to 512, or for a pooling model 128 for each, from 512 to 4096",
        ),
    ] = None
    gpu_memory_utilization: Annotated[
        float,
        Meta(gt=0, le=1),
        Flag(
            Group.MEMORY,
            "The fraction of the GPU's memory to use.",
            docs="serving.md#memory",
            scope="all",
        ),
    ] = 0.92
    kv_cache_tokens: Annotated[
        Annotated[int, Meta(ge=BLOCK_SIZE)] | None,
        Flag(
            Group.MEMORY,
            "The size of the KV cache, in tokens.",
            default="set from the available memory",
            docs="serving.md#memory",
        ),
    ] = None
    kv_cache_memory_bytes: Annotated[
        Positive | None,
        Flag(
            Group.MEMORY,
            "The size of each worker's KV cache, in bytes. It replaces `--gpu-memory-utilization`.",
            default="set from the available memory",
        ),
    ] = None
    kv_offloading_size: Annotated[
        Annotated[float, Meta(ge=0, le=2**20)] | None,
        Flag(
            Group.MEMORY,
            "The most host memory, in GiB, in which each replica keeps the KV cache that its "
            "devices evict. 0 turns that off.",
            default="a quarter of the available memory on a GPU, and 0 on a CPU",
            docs="serving.md#host-memory",
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool,
        Flag(
            Group.MEMORY,
            "Lets a request reuse the KV cache of an earlier one's prefix.",
            scope="all",
        ),
    ] = True
    responses_store_bytes: Annotated[
        int,
        Meta(ge=0),
        Flag(
            Group.MEMORY,
            "The memory in which each frontend keeps recent replies of the Responses API, for "
            "`previous_response_id` and `item_reference`. `0` stores nothing.",
            default="`256M`",
            scope="server",
        ),
    ] = 256 << 20
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8", "fp8_e4m3"],
        Flag(
            Group.MEMORY,
            "The data type of the KV cache. `auto` follows `--dtype`. `fp8` and `fp8_e4m3` are "
            "the same 8-bit type, which fits twice as many tokens as a 16-bit one.",
            docs="quantization.md#the-kv-cache",
        ),
    ] = "auto"

    chat_template: Annotated[
        str | None,
        Flag(
            Group.REPLIES,
            "A Jinja chat template, or a file that holds one.",
            default="the model's template",
        ),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any] | None,
        Flag(
            Group.REPLIES,
            'Variables for the chat template, such as `{"enable_thinking": false}`. A request can '
            "override them.",
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = None
    tool_call_parser: Annotated[
        ToolCallParser,
        Flag(
            Group.REPLIES,
            "The format of the model's tool calls. `auto` reads it from the chat template.",
            docs="tools.md#formats",
        ),
    ] = "auto"
    enable_auto_tool_choice: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Changes nothing, and is accepted because vLLM commands have it. Each request's "
            "`tool_choice` decides whether tools are called.",
        ),
    ] = True
    exclude_tools_when_tool_choice_none: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Leaves a request's tools out of its prompt when its `tool_choice` is `none`.",
        ),
    ] = False
    reasoning_parser: Annotated[
        ReasoningParser,
        Flag(
            Group.REPLIES,
            "The format of the model's reasoning. `auto` reads it from the chat template, and "
            "`none` leaves reasoning in the reply's text.",
            docs="reasoning.md",
        ),
    ] = "auto"
    generation_config: Annotated[
        str,
        Flag(
            Group.REPLIES,
            "Where the default sampling parameters come from: `auto` for the model's "
            "generation_config.json, `vllm` for none, or a folder that has such a file.",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any],
        Flag(
            Group.REPLIES,
            'Default sampling parameters that replace those, such as `{"temperature": 0.6}`. '
            "A `max_new_tokens` given here, or in that folder, is also the limit of every reply.",
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = {}
    seed: Annotated[
        Annotated[int, Meta(ge=0, le=2**32 - 1)] | None,
        Flag(
            Group.REPLIES,
            "Seeds the requests that have no `seed` of their own, so that the same requests in "
            "the same order get the same replies after every start.",
            default="random",
            scope="all",
        ),
    ] = None
    logprobs_mode: Annotated[
        LogprobsMode,
        Flag(
            Group.REPLIES,
            "Which logprobs to report. `processed_logprobs` are taken after temperature and "
            "filters such as top-p.",
        ),
    ] = "raw_logprobs"
    deterministic: Annotated[
        bool,
        Flag(
            Group.REPLIES,
            "Makes a request's output the same, bit for bit, whatever else is running.",
            docs="reliability.md#deterministic-output",
            scope="all",
        ),
    ] = False

    language_model_only: Annotated[
        bool,
        Flag(
            Group.IMAGES,
            "Leaves the model's vision tower unloaded, and serves only text.",
            docs="images.md#when-the-model-cannot-see",
        ),
    ] = False
    limit_mm_per_prompt: Annotated[
        dict[Literal["image"], Annotated[int, Meta(ge=0)]],
        Flag(
            Group.IMAGES,
            "The most images in one conversation. A limit of `0` is `--language-model-only`.",
            default=f"{_DEFAULT_IMAGE_LIMIT} images",
            accepts='a JSON object such as `{"image": 8}`',
            metavar="JSON",
        ),
    ] = {}
    mm_processor_kwargs: Annotated[
        dict[str, Any] | None,
        Flag(
            Group.IMAGES,
            'Settings for the image processor, such as `{"max_pixels": 1000000}`.',
            docs="images.md#size-and-tokens",
            accepts="a JSON object",
            metavar="JSON",
        ),
    ] = None
    mm_processor_cache_gb: Annotated[
        float,
        Meta(ge=0, le=1024),
        Flag(Group.IMAGES, "The GiB in which each frontend keeps the images that it has decoded."),
    ] = 1.0
    allowed_media_domains: Annotated[
        Host | list[Host] | None,
        Flag(
            Group.IMAGES,
            "The hosts from which the server fetches images.",
            docs="images.md#urls-and-local-files",
            accepts="host names or IP addresses, with no scheme, port or wildcard",
            metavar="HOST...",
            several=True,
        ),
    ] = None
    allowed_local_media_path: Annotated[
        str | None,
        Flag(
            Group.IMAGES,
            "The folder whose images a request may name with a `file://` URL.",
            docs="images.md#urls-and-local-files",
            aliases=(("", None),),
        ),
    ] = None

    lora_modules: Annotated[
        dict[Name, Name],
        Flag(
            Group.LORA,
            "The adapters to serve. Each path is a PEFT folder or a Hugging Face name. `launch` "
            "also takes a dict from name to path.",
            accepts="`NAME=PATH` for each adapter, with no name twice",
            metavar="NAME=PATH...",
            several=True,
            docs="lora.md",
        ),
    ] = {}
    allow_runtime_lora_updating: Annotated[
        bool, Flag(Group.LORA, "Adds the HTTP routes that load and unload adapters.")
    ] = False
    enable_lora: Annotated[
        bool,
        Flag(
            Group.LORA,
            "Implied by `--lora-modules` and by `--allow-runtime-lora-updating`. It is accepted "
            "because vLLM commands have it.",
        ),
    ] = False
    max_loras: Annotated[
        Annotated[int, Meta(ge=1, le=255)] | None,
        Flag(
            Group.LORA, "The most adapters on the device at once, and so in one step.", default="8"
        ),
    ] = None
    max_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Flag(
            Group.LORA,
            "The highest LoRA rank that can be loaded.",
            default="the highest in `--lora-modules`; at least 64 with run-time loading",
        ),
    ] = None
    max_expert_lora_rank: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        Flag(
            Group.LORA,
            "The highest LoRA rank that can be loaded on routed experts and their routers.",
            default="the highest in `--lora-modules`, or no room for such adapters",
        ),
    ] = None

    speculative: Annotated[
        str | None,
        Flag(
            Group.SPECULATION,
            "Turns speculative decoding on. Give `ngram`, `mtp` for the checkpoint's own draft "
            "head, or the Hugging Face name or folder of a draft head or a draft model. `none` "
            "turns it off.",
            aliases=(("none", None),),
            docs="speculation.md",
        ),
    ] = None
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=MAX_DRAFTS)] | None,
        Flag(Group.SPECULATION, "A fixed number of draft tokens per step.", default="adaptive"),
    ] = None

    enable_control_routes: Annotated[
        bool,
        Flag(
            Group.TRAINING,
            "Adds the routes that pause the server, put it to sleep and update its weights.",
            docs="training.md",
            scope="server",
        ),
    ] = False
    enable_sleep_mode: Annotated[
        bool,
        Flag(
            Group.TRAINING,
            "Lets the client library pause the server and put it to sleep, without those routes.",
            scope="server",
        ),
    ] = False

    max_queued_requests: Annotated[
        Positive,
        Flag(
            Group.RELIABILITY,
            "With this many requests running and waiting, new ones are refused (HTTP 429).",
            scope="all",
        ),
    ] = 65536
    max_restarts: Annotated[
        int,
        Meta(ge=0),
        Flag(
            Group.RELIABILITY,
            "The most failed processes to replace in ten minutes. `0` turns recovery off.",
            docs="reliability.md#recovery",
            scope="all",
        ),
    ] = 10
    step_timeout: Annotated[
        Annotated[float, Meta(ge=0.1, le=_SECONDS_PER_DAY)] | None,
        Flag(
            Group.RELIABILITY,
            "The seconds that a worker may stay silent before it is replaced.",
            default="30 on a GPU, 600 on a CPU",
            scope="all",
        ),
    ] = None
    disable_log_stats: Annotated[
        bool, Flag(Group.RELIABILITY, "Turns the log's throughput lines off.", scope="all")
    ] = False
    shutdown_timeout: Annotated[
        float,
        Meta(ge=0, le=_SECONDS_PER_DAY),
        Flag(
            Group.RELIABILITY,
            "The seconds that open requests get to finish after SIGTERM.",
            scope="server",
        ),
    ] = 25.0

    tensor_parallel_size: Annotated[
        int,
        Meta(ge=1, le=64),
        Flag(
            Group.PARALLELISM,
            "The number of GPUs that share one copy of the model.",
            short="-tp",
            docs="scaling.md",
        ),
    ] = 1
    enable_expert_parallel: Annotated[
        bool,
        Flag(
            Group.PARALLELISM,
            "Give each GPU of `--tensor-parallel-size` some of the experts whole, instead of a "
            "slice of each.",
            short="-ep",
            docs="scaling.md#expert-parallelism",
        ),
    ] = False
    data_parallel_size: Annotated[
        int,
        Meta(ge=1, le=256),
        Flag(Group.PARALLELISM, "The number of replicas of the model to run.", short="-dp"),
    ] = 1
    api_server_count: Annotated[
        int,
        Meta(ge=1, le=64),
        Flag(
            Group.PARALLELISM,
            "The number of frontend processes that share the HTTP port.",
            short="-asc",
            scope="server",
        ),
    ] = 1
    distributed_backend: Annotated[
        Literal["auto", "nccl", "gloo"],
        Flag(
            Group.PARALLELISM,
            "How tensor-parallel workers communicate. `auto` is `nccl` on GPUs and `gloo` on "
            "CPUs. With `gloo`, workers may share a GPU.",
            scope="all",
        ),
    ] = "auto"
    distributed_executor_backend: Annotated[
        Literal["mp", "ray"],
        Flag(
            Group.PARALLELISM,
            "Where replicas run: `mp` on this machine, or `ray` on a Ray cluster.",
            aliases=(("uni", "mp"),),
            scope="server",
        ),
    ] = "mp"

    @property
    def controllable(self) -> bool:
        """Whether the server can be paused and put to sleep."""
        return self.enable_control_routes or self.enable_sleep_mode

    @property
    def each_model(self) -> list["ServerConfig"]:
        """Each model's complete flags. Only the launcher sees a config that has `models`."""
        return self.models or [self]

    @property
    def api_keys(self) -> list[str]:
        """Every key that the server takes. With none, it serves everyone."""
        return [self.api_key] if isinstance(self.api_key, str) else self.api_key or []

    @property
    def served_names(self) -> list[str]:
        """Every name of the base model in the HTTP API. Replies use the first."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))

    @property
    def max_images(self) -> int:
        """The most images in one prompt. With 0, the model's vision tower is not loaded."""
        limit = self.limit_mm_per_prompt.get("image", _DEFAULT_IMAGE_LIMIT)
        return 0 if self.language_model_only else limit

    @property
    def media_hosts(self) -> list[str]:
        """Every host from which images may be fetched."""
        hosts = self.allowed_media_domains
        return [hosts] if isinstance(hosts, str) else hosts or []

    @property
    def rounding(self) -> Rounding | None:
        """The format that weights are rounded to, if `quantization` does not only name a format."""
        return next((each for each in get_args(Rounding) if each == self.quantization), None)

    @property
    def frozen_seconds(self) -> float:
        """How long a process may stay stopped by a signal before it counts as failed."""
        return min(self.step_timeout or _MAX_FROZEN_SECONDS, _MAX_FROZEN_SECONDS)

    def step_seconds(self, device: str) -> float:
        """Returns how long a worker may stay silent: `step_timeout`, or the device's default."""
        return self.step_timeout or (600.0 if device == "cpu" else 30.0)

    @property
    def workers_per_machine(self) -> int:
        """How many workers are known to share a machine. Ray may place each replica elsewhere."""
        if self.distributed_executor_backend == "ray":
            return self.tensor_parallel_size
        return self.tensor_parallel_size * self.data_parallel_size
