# Every component on the first OpenCL device. `pycasp info --backend opencl` lists them.
name_of_backend_to_use: opencl
opencl_device_id: 0
