"""Prepares and runs the calls to a pooling model: embed, classify, score and rerank.

`processor.py` validates a call and makes a `PoolingJob`, whose prompts come from `prompts.py`.
`run.py` feeds the job to the engine. The HTTP routes and the ZeroMQ server both use these.
"""
