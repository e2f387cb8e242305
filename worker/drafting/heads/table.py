"""Lists the draft heads, each with the drafter that runs it, by `HeadConfig.kind`."""

from headrace.worker.drafting.heads.assistant import AssistantDrafter, AssistantHead
from headrace.worker.drafting.heads.dflash import DFlashDrafter, DFlashHead
from headrace.worker.drafting.heads.drafter import HeadDrafter
from headrace.worker.drafting.heads.eagle3 import Eagle3Head
from headrace.worker.drafting.heads.head import DraftHead
from headrace.worker.drafting.heads.mtp import MtpHead

HEADS: dict[str, tuple[type[DraftHead], type[HeadDrafter]]] = {
    "assistant": (AssistantHead, AssistantDrafter),
    "dflash": (DFlashHead, DFlashDrafter),
    "eagle3": (Eagle3Head, HeadDrafter),
    "mtp": (MtpHead, HeadDrafter),
}
