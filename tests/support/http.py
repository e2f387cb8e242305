"""An HTTP client for a real cluster, with short ways to ask for a completion."""

import http.client
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from tests.frontend.scripted import events, strict_json


def get(url, **options):
    """Is `httpx.get` for polling a plain HTTP server, over a new connection each time.

    By default httpx loads every root certificate for each call, which takes 50 ms of CPU time, so a
    loop that polls with it takes a whole core from the server that it waits for.
    """
    return httpx.get(url, verify=False, trust_env=False, **options)


class Api(httpx.Client):
    """Each method's keywords are fields of a /v1/completions request, greedy by default."""

    def __init__(self, cluster):
        super().__init__(base_url=cluster.url, timeout=300, trust_env=False)

    def ask(self, **fields):
        body = {"prompt": "The river runs", "temperature": 0, "return_token_ids": True} | fields
        return self.post("/v1/completions", json=body)

    def choice(self, **fields):
        reply = self.ask(**fields)
        assert reply.status_code == 200, reply.text
        return strict_json(reply.text)["choices"][0]

    def deltas(self, **fields):
        return [chunk["choices"][0] for chunk in events(self.ask(stream=True, **fields).text)]

    def both_ways(self, **fields):
        """Returns the whole choice and its streamed deltas, after checking that they agree."""
        with ThreadPoolExecutor() as pool:
            streamed = pool.submit(self.deltas, **fields)
            whole, deltas = self.choice(**fields), streamed.result()
        assert "".join(delta["text"] for delta in deltas) == whole["text"]
        reasons = [delta["finish_reason"] for delta in deltas]
        assert reasons == [None] * (len(deltas) - 1) + [whole["finish_reason"]]
        return whole, deltas

    def refusal(self, **fields):
        """Returns the error of a request that must be refused before its stream begins."""
        reply = self.ask(stream=True, **fields)
        assert reply.status_code == 400, reply.text
        return reply.json()["error"]

    def wait_for(self, condition):
        """Polls /status until it meets the condition, and returns it."""
        deadline = time.monotonic() + 60
        while not condition(status := self.get("/status").json()):
            assert time.monotonic() < deadline, status
            time.sleep(0.02)
        return status


def read_reply(connection):
    """Returns the status and the body of the next reply on a plain socket."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply.status, reply.read()
