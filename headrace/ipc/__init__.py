"""Defines every message between Headrace's processes, and the socket set-up that they share.

    client ── ToFrontend ──► frontend ── ToScheduler ──► scheduler ── ToWorker ──► worker, rank 0
           ◄── ToClient ───           ◄─ FromScheduler ─           ◄─ FromWorker ─      │
                                                                                    ToFollower
    every child process ── ToLauncher ──► launcher                                      ▼
                                                                                   other ranks

Each link has a `*_messages.py` file, and `payloads.py` holds the request data that crosses several.
A message is a msgspec struct, sent as one ZeroMQ frame of msgpack; nothing is pickled. Its class
name is the tag by which the receiver tells it from the link's other messages. From a frontend to
the scheduler, and on to rank 0, each picture's bytes follow in a frame of their own (`frames.py`).

A struct marked `array_like` is encoded as an array, without its field names. That keeps the
messages that travel with every step or token small, and makes the order of their fields matter.
"""
