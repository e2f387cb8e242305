"""Lists the draft heads, each with the drafter that runs it, by `HeadConfig.kind`."""

from headrace.worker.drafting.heads.drafter import HeadDrafter
from headrace.worker.drafting.heads.eagle3 import Eagle3Head
from headrace.worker.drafting.heads.head import DraftHead
from headrace.worker.drafting.heads.mtp import MtpHead

HEADS: dict[str, tuple[type[DraftHead], type[HeadDrafter]]] = {
    "eagle3": (Eagle3Head, HeadDrafter),
    "mtp": (MtpHead, HeadDrafter),
}
