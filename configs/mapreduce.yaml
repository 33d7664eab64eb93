# pycasp.map, and the commands that take --runner, use processes on this machine.
MapReduce:
  runner: local
  workers: 2
  timeout: 600
  # mrjob's own options may stand here too. This one waits for --runner hadoop.
  jobconf:
    mapreduce.map.memory.mb: 1024
