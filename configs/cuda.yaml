# Every component on the first GPU. Without one, this is an error that says what is missing.
backend: cuda
cuda_device_id: 0
