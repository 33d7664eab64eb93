# Every key, at its default. A component's section overrides the top level.
backend: auto                  # auto, openmp (also "cilk"), cuda, opencl, cuda-sim or numpy
threads: null                  # null: every core that the process may use
cache_dir: null                # null: the user's cache folder

GMM:
  backend: auto
  template_path: null          # a folder whose templates take the place of PyCASP's
  autotune: false              # true: time the kernels for each new shape
  cuda_device_id: 0
  opencl_device_id: 0

SVM:
  backend: auto

Features:
  backend: auto

KMeans:
  backend: auto
