"""Ways to combine components (Gonina's thesis, chapter 6). Nothing here knows a model.

`memory` and `pipeline` keep data on a device between components. `deferred` records calls as a
graph, which `execute` runs. `mapreduce` applies a function to many items, on one of the `runners`,
as `tasks`. Both `execute` and `tasks` start the processes in `workers`.
"""
