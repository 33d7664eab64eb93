/* ---- Warps, blocks and grids --------------------------------------------------------------- */

UNCHECKED_INLINE int in_turn(int k, int count) { return backwards ? count - 1 - k : k; }

/* Runs its lanes until they all end or reach a barrier. */
UNCHECKED static void run_warp(int first, int lanes)
{
    for (const Fibre *warp = fibres + first;;) {
        for (int k = 0; k < lanes && !failed; k++) {
            const int thread = places[OF_THREAD].x = first + in_turn(k, lanes);
            running = fibres + thread, stamp = epoch + thread;
            own_stack = (uintptr_t)stacks + (size_t)thread * STACK_BYTES;
            transfer(scheduler, running->resume);
        }
        running = nullptr;
        int waiting = 0, together = 0, line = 0;
        for (int lane = 0; lane < lanes; lane++)
            if (warp[lane].state == IN_WARP) {
                waiting++, line = warp[lane].line, together += line == warp->line;
                offers[lane] = warp[lane].offer;
            }
        if (waiting && together != WARP)
            fault("some lanes of a warp skip line %d", line);
        if (!waiting || failed)
            return;
    }
}

UNCHECKED static void run_block(int threads)
{
    const int warps = (threads + WARP - 1) / WARP;
    memset(shared_memory, 0xFF, shared.bytes);
    block_began = epoch += STAMP_THREADS;
    for (;; epoch += STAMP_THREADS) {
        for (int k = 0; k < warps; k++) {
            const int first = in_turn(k, warps) * WARP;
            run_warp(first, threads - first < WARP ? threads - first : WARP);
        }
        any_in_block = false;
        for (const Fibre *fibre = fibres; fibre < fibres + threads; fibre++) {
            if (fibre->line != fibres->line)
                fault("some threads skip the barrier in line %d", fibre->line ?: fibres->line);
            any_in_block |= fibre->offer;
        }
        if (failed || fibres->state == ENDED)
            return;
    }
}

/* A kernel must ask before it takes more than UNASKED_BYTES. Only the last request is kept. */
static const void *asker;
static int asked_bytes;

UNCHECKED static void allow_shared(const void *kernel, int bytes)
{
    asker = kernel, asked_bytes = bytes;
}

UNCHECKED static void run_grid(const void *kernel, const dim3 &grid, int threads, int bytes)
{
    if (grid.x - 1 >= 0x7FFFFFFF || grid.y - 1 >= 0xFFFF || grid.z - 1 >= 0xFFFF)
        fault("a grid cannot be %u by %u by %u", grid.x, grid.y, grid.z);
    if (bytes > (kernel == asker ? asked_bytes : UNASKED_BYTES))
        fault("%d bytes are too much shared memory", bytes);
    if (failed)
        return;
    make_fibres(threads);
    shared.bytes = bytes, kernel_began = epoch += STAMP_THREADS;
    places[OF_GRID] = {grid.x, grid.y, grid.z};
    for (unsigned z = 0; z < grid.z; z++)
        for (unsigned y = 0; y < grid.y; y++)
            for (unsigned x = 0; x < grid.x && !failed; x++) {
                places[OF_BLOCK] = {(unsigned)in_turn(x, grid.x), y, z};
                run_block(threads);
            }
    if (failed)
        n_made = 0;  /* Some fibres are part of the way through the kernel. */
}

template <typename... Parameters, typename... Arguments>
UNCHECKED static void launch(void (*kernel)(Parameters...), dim3 grid, int threads, int bytes,
                             const Arguments &...arguments)
{
    auto call = [&]() UNCHECKED { kernel(arguments...); };
    static decltype(call) *current;
    current = &call;
    body = []() UNCHECKED { (*current)(); };
    run_grid((const void *)kernel, grid, threads, bytes);
    close();
}
