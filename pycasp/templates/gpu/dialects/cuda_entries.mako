/* ---- The entries ------------------------------------------------------------------------------
 * Python calls launch_<kernel>, which queues the kernel and returns "" or what went wrong. */

#ifdef __CUDACC__  /* The simulator has its own. */
#define SHARED(Type) extern __shared__ __align__(16) char memory[]; Type *shared = (Type *)memory
#define LAUNCH(entry, grid, bytes, stream, ...) entry<<<grid, THREADS, bytes, stream>>>(__VA_ARGS__)
static cudaError_t use_device(int device, cudaStream_t) { return cudaSetDevice(device); }
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define ARRAY(Pointer, name) (Pointer)name

template <int BYTES, typename... Parameters>
static const char *launch(int device, int64_t stream, dim3 grid, void (*entry)(Parameters...),
                          Parameters... arguments)
{
    static_assert(BYTES <= MAX_SHARED_BYTES, "too much shared memory for this card");
    cudaError_t status = use_device(device, (cudaStream_t)stream);
    if (status == cudaSuccess && BYTES > 48 << 10)
        status = cudaFuncSetAttribute(entry, cudaFuncAttributeMaxDynamicSharedMemorySize, BYTES);
    if (status == cudaSuccess)
        LAUNCH(entry, grid, BYTES, (cudaStream_t)stream, arguments...);
    const cudaError_t last = cudaGetLastError();  /* Or the next launch would find it. */
    status = status == cudaSuccess ? last : status;
    return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

% for kernel in kernels:
<% names = ", ".join(each.name for each in kernel.parameters) %>\
static __global__ __launch_bounds__(THREADS, ${kernel.resident_blocks})
void ${kernel.name}_entry(${", ".join(f"{each.type} {each.name}" for each in kernel.parameters)})
{
% if kernel.shared:
    SHARED(${kernel.shared});
% endif
    ${kernel.name}(${"shared, " if kernel.shared else ""}${names});
}

EXPORT const char *launch_${kernel.name}(int _device, int64_t _stream, int _x, int _y, int _z\
% for field in kernel.fields:
, ${"int64_t" if field.is_array else field.c_type} ${field.name}\
% endfor
)
{
% for each in kernel.parameters:
    ${each.type} ${each.name} = ${each.initializer};
% endfor
    return launch<${f"sizeof({kernel.shared})" if kernel.shared else 0}>(_device, _stream, dim3(_x, _y, _z), ${kernel.name}_entry, ${names});
}

% endfor
<% stages = [each for each in kernels if each.name.startswith("stage_")] %>\
% if stages:
<% shared = stages[0].fields[:-1] %>\
/* Queues `count` stages in one call. Each has three numbers at `plan`, as `Call.run_stages` says. */
EXPORT const char *launch_stages(int _device, int64_t _stream, int64_t _plan, int _count\
% for field in shared:
, ${"int64_t" if field.is_array else field.c_type} ${field.name}\
% endfor
)
{
    static decltype(&launch_stage_0) const STAGES[] = {${", ".join(f"launch_stage_{k}" for k in range(len(stages)))}};
    const char *fault = "";
    for (const int64_t *row = (const int64_t *)_plan; _count-- && !*fault; row += 3)
        fault = STAGES[row[0]](_device, _stream, row[1], 1, 1, ${"".join(f"{each.name}, " for each in shared)}row[2]);
    return fault;
}
% endif
