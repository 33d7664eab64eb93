"""MapReduce: one function over many items, in this process, in others, or on a cluster.

The caller's `api` packs a `payload`, and `engines` has a `launcher` process run mrjob's `job`. Each
`task` of that job hands its items to a `worker` process, whose outcomes come back the same way.
"""
