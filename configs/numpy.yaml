# For a machine without a C compiler: the same answers, more slowly, and no warning.
backend: numpy
