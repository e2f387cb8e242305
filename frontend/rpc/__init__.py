"""The ZeroMQ API, which the client library uses in place of HTTP.

server.py owns the socket and runs the calls, frames.py decodes them, and peer.py buffers each
client's replies. The messages are defined in `headrace.ipc.client_messages`.
"""
