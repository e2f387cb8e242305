"""Defines the flags for which model is served, and on which device."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from headrace.config.groups.flag import Flag, Group, Name

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

Dtype = Literal["bfloat16", "float16", "float32"]
Rounding = Literal["int4", "int8", "fp8"]
Quantization = Literal[
    Rounding, "auto-round", "awq", "compressed-tensors", "gptq", "modelopt", "moe_wna16", "mxfp4"
]


class ModelFlags(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A part of `ServerConfig`."""

    model: Annotated[
        str, Flag(Group.MODEL, "A Hugging Face model name or a local folder.", docs="models.md")
    ] = DEFAULT_MODEL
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

    @property
    def served_names(self) -> list[str]:
        """Every name of the base model in the HTTP API. Replies use the first."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))

    @property
    def rounding(self) -> Rounding | None:
        """The format that weights are rounded to, if `quantization` does not only name a format."""
        return next((each for each in get_args(Rounding) if each == self.quantization), None)
