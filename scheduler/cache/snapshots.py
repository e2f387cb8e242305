"""Brings prefix caching to models with recurrent state, by saving snapshots of that state.

Recurrent state cannot be rewound to an earlier token, so a prefix hit can end only where a snapshot
was saved, which is always at the end of a block. A prefill saves up to two. One is near the end of
its prompt, for the conversation's next turn. The other is where the prompt diverges from the cached
KV, for other requests with the same beginning.

The worker restores snapshots before a step's forward pass and saves them after it. A snapshot is
held while the step that restores it is being planned, and until the one that saves it is committed.
"""

from headrace.config.limits import BLOCK_SIZE
from headrace.scheduler.cache.blocks import Blocks
from headrace.scheduler.cache.host import HostTier
from headrace.scheduler.request import Request

# The snapshot stays this many tokens before the prompt's end, because a chat template may end a
# prompt with a few tokens that it leaves out of the next turn's prompt.
END_MARGIN = 8
# A snapshot costs its prompt one more step, which is not worth it to save fewer tokens than this.
MIN_SAVED_TOKENS = 48
# To save that step, the snapshot moves back by up to this many tokens to where a chunk ends anyway.
MAX_MOVED_TOKENS = 192


class Snapshots:
    """The last pool of blocks. Each snapshot is cached under its last KV block's hash."""

    def __init__(self, blocks: Blocks, host: HostTier) -> None:
        self._blocks, self._host = blocks, host
        self.pool = len(blocks.sizes) - 1

    def admit(self, request: Request) -> None:
        """Chooses where a new prefill will save snapshots."""
        start = request.kv_length
        lengths = {request.branch_length}
        if _near_end(request) - start >= MIN_SAVED_TOKENS:
            lengths.add(_near_end(request))
        request.snapshot_lengths = sorted(length for length in lengths if length > start)

    def restore(self, request: Request) -> int:
        """Releases the snapshot of a request's hit, and returns its place, or 0 if it has none."""
        if (snapshot := request.restoring) is None:
            return 0
        request.restoring = None
        self._blocks.release([snapshot], self._host.stamp(request))
        return snapshot.place

    def move_to_chunk_end(self, request: Request, query_len: int) -> None:
        """Moves the prompt's last snapshot into this chunk, if the chunk ends shortly before it."""
        lengths, end = request.snapshot_lengths, request.planned_length + query_len
        boundary = end // BLOCK_SIZE * BLOCK_SIZE
        if (
            lengths == [_near_end(request)]
            and end < lengths[0] <= boundary + MAX_MOVED_TOKENS
            and boundary - request.planned_length >= MIN_SAVED_TOKENS
        ):
            lengths[0] = boundary

    def plan_chunk(self, request: Request, query_len: int, spare_blocks: int) -> tuple[int, bool]:
        """Ends a prefill chunk at the request's next snapshot, if the chunk reaches that far.

        Returns the chunk's length, and whether it has added a snapshot to `request.saving`. A
        snapshot is skipped if it would not leave `spare_blocks` in each cache group.
        """
        lengths = request.snapshot_lengths
        while lengths and lengths[0] <= request.planned_length + query_len:
            length = lengths.pop(0)
            if self._blocks.fits([spare_blocks] * self.pool + [1]):
                request.saving += self._blocks.allocate(self.pool)
                return length - request.planned_length, True
        return query_len, False

    def commit(self, request: Request) -> None:
        """Publishes and releases a snapshot, after the chunk that saved it has been committed."""
        snapshot = request.saving.pop(0)
        if not request.done:  # Otherwise that chunk was discarded, and `kv_length` is out of date.
            self._blocks.publish(snapshot, request.hashes[request.kv_length // BLOCK_SIZE - 1])
        self._blocks.release([snapshot], self._host.stamp(request))


def _near_end(request: Request) -> int:
    """Returns the last block boundary that is at least END_MARGIN before the prompt's end."""
    return (len(request.tokens) - END_MARGIN) // BLOCK_SIZE * BLOCK_SIZE
