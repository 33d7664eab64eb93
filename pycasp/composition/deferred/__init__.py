"""Deferred execution, as in Delite (Chafi et al., 2011): calls return proxies, and Dask runs them.

`capture` takes a call's arguments as they are, `graph` keeps the calls in the program's order, and
`running` gives a batch of them to Dask, after `improving` it. Each is `performing`'s work, in a
thread or in one of the `helpers`.
"""
