# Every component on the first OpenCL device. `pycasp info --backend opencl` lists them.
backend: opencl
opencl_device_id: 0
