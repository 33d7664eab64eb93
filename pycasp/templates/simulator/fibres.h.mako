/* ---- Fibres -----------------------------------------------------------------------------------
 * A thread runs until it ends, or waits for its warp or its block. Then the scheduler takes over. */

enum State { ENDED, AT_BARRIER, IN_WARP };
enum { STACK_BYTES = (128 << 10) + 320 };  /* Not a power of 2, so that stacks share a cache. */

struct Fibre { void *resume[5]; State state; int line; uint64_t offer; };

static Fibre fibres[MAX_THREADS], *running;
static char *stacks;
static int n_made;
static void *scheduler[5];
static void (*body)();

enum Place { OF_THREAD, OF_BLOCK, OF_GRID };
static struct Index { unsigned x, y, z; } places[3];

/* It is `const` because, for any one fibre, its answer never changes within a kernel. */
UNCHECKED __attribute__((const, noinline)) static Index place(Place which) { return places[which]; }

static bool failed;
static char message[256];

UNCHECKED __attribute__((noinline)) static void jump(void **to) { __builtin_longjmp(to, 1); }

UNCHECKED __attribute__((noipa)) static void transfer(void **from, void **to)
{
    if (!__builtin_setjmp(from))
        jump(to);
}

/* Keeps the first fault's message. In a fibre, it does not return. */
UNCHECKED __attribute__((noinline, cold, format(printf, 1, 2)))
static void fault(const char *format, ...)
{
    if (!failed) {
        va_list values;
        va_start(values, format);
        const int n = vsnprintf(message, sizeof message / 2, format, values);
        va_end(values);
        if (running)
            snprintf(message + n, sizeof message - n, ", in thread %u of block (%u, %u, %u)",
                     places[OF_THREAD].x, places[OF_BLOCK].x, places[OF_BLOCK].y, places[OF_BLOCK].z);
    }
    failed = true;
    if (running)
        jump(scheduler);
}

UNCHECKED_INLINE void wait(State state, int line, uint64_t offer)
{
    running->state = state, running->line = line, running->offer = offer;
    transfer(running->resume, scheduler);
}

UNCHECKED static void live()
{
    for (;;) {
        wait(ENDED, 0, 0);
        body();
    }
}

UNCHECKED __attribute__((noipa)) static void begin(ucontext_t *context)
{
    if (!__builtin_setjmp(scheduler))
        setcontext(context);
}

UNCHECKED static void *zeroed_pages(size_t bytes)
{
    void *pages = mmap(0, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED)
        fault("the simulator has run out of memory");
    return pages == MAP_FAILED ? nullptr : pages;
}

UNCHECKED static void make_fibres(int count)
{
    if (!stacks)
        stacks = (char *)zeroed_pages((size_t)MAX_THREADS * STACK_BYTES);
    for (; stacks && n_made < count; n_made++) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack.ss_sp = stacks + (size_t)n_made * STACK_BYTES;
        context.uc_stack.ss_size = STACK_BYTES;
        makecontext(&context, live, 0);
        running = fibres + n_made;
        begin(&context);
        running = nullptr;
    }
}

/* What the threads offered at the last barrier, and the lanes at the last step of their warp. */
static bool any_in_block;
static uint64_t offers[WARP];

UNCHECKED static bool block_or(bool vote, int line)
{
    wait(AT_BARRIER, line, vote);
    return any_in_block;
}

template <typename T> UNCHECKED static T shuffle_xor(unsigned mask, T value, int lanes, int line)
{
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    if (mask != ~0u)
        fault("line %d names only a part of its warp, which is not simulated", line);
    wait(IN_WARP, line, bits);
    memcpy(&value, offers + (places[OF_THREAD].x % WARP ^ lanes), sizeof value);
    return value;
}
