"""Defines the flags for which images a request may have."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from headrace.config.groups.flag import Flag, Group
from headrace.config.groups.replies import ReplyFlags

_DEFAULT_IMAGE_LIMIT = 999

Host = Annotated[str, Meta(pattern=r"\A([\w.-]+|[\da-fA-F]*:[\da-fA-F]*:[\da-fA-F:.]*)\Z")]


class ImageFlags(ReplyFlags, frozen=True, kw_only=True):
    """A part of `ServerConfig`."""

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
    ] = field(default_factory=dict)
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
