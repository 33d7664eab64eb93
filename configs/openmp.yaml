# Compiled kernels on two cores. Without a working compiler this is an error, not a fallback.
backend: openmp
threads: 2
