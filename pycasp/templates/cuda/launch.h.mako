/* ---- The interface to Python ------------------------------------------------------------------
 * A launcher runs on the host. It takes a context first, starts its kernels, waits for them, and
 * returns "" or what went wrong. An array is row-major, and a vector has one column. Indices that
 * were uploaded can still be read at `host`, to plan grids by. */

#include <stdint.h>

#ifdef __CUDACC__  /* The simulator has its own. */
#pragma nv_diag_suppress 177  /* No library uses all of this. */
#define UNROLL _Pragma("unroll")
#define UNROLL_TWICE _Pragma("unroll 2")
#define ROLLED _Pragma("unroll 1")
#define SHARED(Type, name) extern __shared__ __align__(16) char memory[]; Type &name = *(Type *)memory
#define LAUNCH(kernel, grid, threads, bytes, stream, ...) \
    kernel<<<grid, threads, bytes, stream>>>(__VA_ARGS__)
static cudaError_t use_device(int device, cudaStream_t) { return cudaSetDevice(device); }
#endif

#define EXPORT extern "C" __attribute__((visibility("default")))
#define DEVICE static __device__ __forceinline__
#define BOTH static __host__ __device__ __forceinline__

typedef struct { int64_t *data; int64_t rows, columns; } host_array;
typedef struct { float *data; int64_t rows, columns; int64_t *host; } float_array;
typedef struct { double *data; int64_t rows, columns; int64_t *host; } double_array;
typedef struct { int64_t *data; int64_t rows, columns; int64_t *host; } index_array;

typedef ${real} real;
typedef ${real}_array real_array;

constexpr int WARP = 32, WARPS = 8, THREADS = WARP * WARPS;
constexpr int MAX_SHARED_BYTES = ${gpu.shared_bytes};
constexpr int FULL_GRID = ${4 * gpu.multiprocessors};  /* Enough blocks to keep the card busy. */

template <typename T> BOTH T lesser(T a, T b) { return b < a ? b : a; }
template <typename T> BOTH T greater(T a, T b) { return b > a ? b : a; }
BOTH int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
BOTH int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }
BOTH int64_t parts_of(int64_t n, int64_t size) { return (n + size - 1) / size; }

struct NoShared {};

/* One call of a launcher. It takes its work space, asks if there `is_room`, and then launches. */
class Call {
    struct Context { int64_t device, stream, space, space_bytes, wanted_bytes; } *context;
    cudaStream_t stream;
    cudaError_t status;
    int64_t taken = 0;

    void note(cudaError_t result) { status = status == cudaSuccess ? result : status; }

public:
    explicit Call(host_array given) : context((Context *)given.data)
    {
        stream = (cudaStream_t)context->stream;
        status = use_device(context->device, stream);
    }

    template <typename T> T *take(int64_t count)
    {
        T *part = (T *)(context->space + taken);
        taken += parts_of(count * sizeof(T), 256) * 256;
        return part;
    }

    /* If there is not, the launcher finishes, and Python calls it again with enough. */
    bool is_room()
    {
        context->wanted_bytes = taken > context->space_bytes ? taken : 0;
        return !context->wanted_bytes;
    }

    template <typename Shared = NoShared, typename... Parameters, typename... Arguments>
    void launch(void (*kernel)(Parameters...), dim3 grid, int threads,
                const Arguments &...arguments)
    {
        static_assert(sizeof(Shared) <= MAX_SHARED_BYTES, "too much shared memory for this card");
        const int bytes = sizeof(Shared);
        if (bytes > 48 << 10)
            note(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
        if (status != cudaSuccess || !grid.x || !grid.y || !grid.z)
            return;
        LAUNCH(kernel, grid, threads, bytes, stream, arguments...);
        note(cudaGetLastError());
    }

    const char *finish()
    {
        note(cudaStreamSynchronize(stream));
        (void)cudaGetLastError();  /* Or the next call would find it. */
        return status == cudaSuccess ? "" : cudaGetErrorString(status);
    }
};

/* ---- Threads ------------------------------------------------------------------------------- */

DEVICE int lane() { return threadIdx.x % WARP; }
DEVICE int warp() { return threadIdx.x / WARP; }
DEVICE int64_t grid_thread() { return (int64_t)blockIdx.x * THREADS + threadIdx.x; }
DEVICE double infinity() { return __longlong_as_double(0x7FFLL << 52); }

/* Numbers that are loaded and stored together. */
template <int N> struct alignas(N * sizeof(real) < 16 ? N * sizeof(real) : 16) Pack { real at[N]; };

/* Every lane gets the same bits. */
DEVICE double warp_sum(double term)
{
    UNROLL for (int apart = WARP / 2; apart; apart /= 2)
        term += __shfl_xor_sync(~0u, term, apart);
    return term;
}

struct WarpSums { double of[WARPS]; };

/* So does every thread. There must be a barrier before `sums` is used again. */
DEVICE double block_sum(WarpSums &sums, double term)
{
    term = warp_sum(term);
    if (lane() == 0)
        sums.of[warp()] = term;
    __syncthreads();
    double total = 0;
    UNROLL for (int w = 0; w < WARPS; w++)
        total += sums.of[w];
    return total;
}
