"""Plays a trainer that broadcasts weights as slime does, through torch's own process groups."""

import os
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest.mock import patch

from torch import distributed
from torch.distributed import distributed_c10d

from headrace.updates.groups import host_store


class Trainer:
    """Rank 0 of a gloo group that the server behind `api` has joined."""

    def __init__(self, api, name="slime-pp_0", timeout=60):
        self._api, self._name, self._posts = api, name, ThreadPoolExecutor(1)
        world_size = 1 + api.get("/get_world_size").json()["world_size"]
        self._store = host_store("127.0.0.1", 60)
        body = {"master_address": "127.0.0.1", "master_port": str(self._store.port)}
        body |= {"rank_offset": 1, "world_size": world_size, "backend": "gloo", "timeout": timeout}
        joined = self.post("/init_weights_update_group", body)
        with patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
            self._group, _ = distributed_c10d._new_process_group_helper(
                world_size, 0, [], distributed.Backend("gloo"),
                distributed.PrefixStore(name, self._store), group_name=name,
                timeout=timedelta(seconds=60),
            )  # fmt: skip
        assert joined.result().json()["success"]

    def post(self, path, body):
        return self._posts.submit(self._api.post, path, json=body | {"group_name": self._name})

    def announce(self, tensors, **fields):
        body = {
            "names": list(tensors),
            "dtypes": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            "shapes": [list(each.shape) for each in tensors.values()],
        }
        return self.post("/update_weights_from_distributed", body | fields)

    def broadcast(self, tensors):
        for work in [self._group.broadcast([each.detach().contiguous()]) for each in tensors]:
            work.wait()

    def send(self, tensors, bucket=7, **fields):
        """Sends the tensors in buckets, and returns the reply to the last, or to one that fails."""
        pairs = list(tensors.items())
        for start in range(0, len(pairs), bucket):
            some = dict(pairs[start : start + bucket])
            reply = self.announce(some, **fields)
            self.broadcast(some.values())
            if not reply.result().is_success:
                break
        return reply.result()

    def vanish(self):
        """Drops the group's connections without a word, as a trainer's death does."""
        world = distributed_c10d._world
        tables = "pg_map", "pg_names", "pg_backend_config", "pg_to_tag", "pg_group_ranks"
        for table in tables:
            getattr(world, table).pop(self._group, None)
        for groups in world.tags_to_pg.values():
            groups[:] = [each for each in groups if each is not self._group]
        distributed_c10d._unregister_process_group(self._name)
        self._group = self._store = None

    def close(self):
        assert self.post("/destroy_weights_update_group", {}).result().json()["success"]
        self.vanish()
