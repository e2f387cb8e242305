"""Runs an `Engine` as two tensor-parallel ranks in one process, so a test can look inside them."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from unittest.mock import patch

import torch

from headrace.ipc.payloads import Adapter
from headrace.ipc.rank_messages import Relayed
from headrace.kernels import reference
from headrace.worker.ranks import Ranks
from headrace.worker.startup import build
from tests.support import engine


class _ThreadRanks(Ranks):
    """One of two ranks that exchange their tensors through queues."""

    def __init__(self, rank, inboxes):
        self.rank, self.world_size, self.capturable = rank, 2, False
        self._deterministic = True  # `all_reduce` then needs only `all_gather`.
        self._inboxes, self.pids = inboxes, [os.getpid()] * 2

    def all_gather(self, x):
        self._inboxes[1 - self.rank].put(x.clone())
        other = self._inboxes[self.rank].get(timeout=60)
        return torch.stack([other, x] if self.rank else [x, other])

    def broadcast(self, x):
        x.copy_(self.all_gather(x)[0])


@contextmanager
def two_rank_engine(folder, **flags):
    """Yields an engine whose second rank is a thread. Both run the reference backend on the CPU."""
    inboxes, steps, followers = (SimpleQueue(), SimpleQueue()), SimpleQueue(), []

    @torch.inference_mode()
    def follow(config, model, draft):
        runner, _ = build.start_runner(config, model, None, draft, ranks=_ThreadRanks(1, inboxes))
        while relayed := steps.get():
            if isinstance(relayed, Adapter):
                runner.adapters.load(relayed)
            elif isinstance(relayed, Relayed):
                runner.follow(relayed.step, relayed.drafts)
            else:
                runner.transfer(relayed, leader.answers.put)

    def start_both(config, model, compiler, draft):
        followers.append(pool.submit(follow, config, model, draft))
        return build.start_runner(config, model, compiler, draft, ranks=_ThreadRanks(0, inboxes))

    with (
        patch.object(build, "ops_for", lambda *_: reference),
        patch.object(engine, "start_runner", start_both),
        ThreadPoolExecutor(1) as pool,
    ):
        try:
            leader = engine.Engine(folder, device="cpu", **flags)
            leader.runner.relay = steps.put
            if adapters := leader.runner.adapters:
                load = adapters.load
                adapters.load = lambda adapter: (steps.put(adapter), load(adapter))
            yield leader
        finally:
            steps.put(None)
            for follower in followers:
                follower.result()
