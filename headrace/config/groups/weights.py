"""Defines the flags for which adapters and drafts are used, and whether a trainer has control."""

from typing import Annotated

from msgspec import Meta, field

from headrace.config.groups.flag import Flag, Group, Name
from headrace.config.groups.images import ImageFlags
from headrace.config.limits import MAX_DRAFTS


class WeightFlags(ImageFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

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
    ] = field(default_factory=dict)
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
            "Where drafts come from. Give `ngram`, `mtp` for the checkpoint's own draft head, or "
            "the Hugging Face name or folder of a draft head or a draft model. `none` turns "
            "speculative decoding off.",
            default="`mtp` for a dense Qwen3.5 on one GPU with memory to spare, or else `none`",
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
        bool | None,
        Flag(
            Group.TRAINING,
            "Keeps the weights and the KV cache in memory that a sleep can free. It also lets the "
            "client library control the server without those routes.",
            default="on with `--enable-control-routes`",
            docs="pausing.md#sleeping",
            scope="server",
        ),
    ] = None

    @property
    def speculates(self) -> bool:
        """Whether `--speculative` names a drafter. Without the flag, a worker may still use one."""
        return self.speculative not in (None, "none")

    @property
    def controllable(self) -> bool:
        """Whether the server can be paused, and have its weights updated."""
        return self.enable_control_routes or self.may_sleep

    @property
    def may_sleep(self) -> bool:
        if self.enable_sleep_mode is None:
            return self.enable_control_routes
        return self.enable_sleep_mode
