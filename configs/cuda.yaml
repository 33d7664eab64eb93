# Every component on the first GPU. Without one, this is an error that says what is missing.
name_of_backend_to_use: cuda
cuda_device_id: 0
