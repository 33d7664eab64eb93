/* ---- Memory -----------------------------------------------------------------------------------
 * A thread may touch its own stack, its block's shared memory, and the arrays that its kernel was
 * given. Each word that can be written has a shadow, with stamps for its last write and its reads.
 *
 * A stamp is an epoch and a thread. The epoch goes up at every barrier and for every block. Two
 * accesses are in order if they are by one thread, or by one block in different epochs, or by
 * different kernels. Any others race, unless both are reads. */

struct Stream {
    int64_t backwards, n_arrays;
    struct { uintptr_t start, bytes, writable; } arrays[];
};

enum { MAX_ARRAYS = 64, WORD = 4, STAMP_THREADS = 2 * MAX_THREADS, SEVERAL = STAMP_THREADS - 1 };

struct Shadow { uint64_t write, read; };
struct Region { uintptr_t start, bytes; Shadow *shadow; };

alignas(16) static char shared_memory[SHARED_BYTES];
static Shadow shared_shadow[SHARED_BYTES / WORD];
static Region shared = {(uintptr_t)shared_memory, 0, shared_shadow};
static Region regions[MAX_ARRAYS], *recent = regions;
static int n_regions;
static bool backwards;
static uint64_t stamp, epoch = STAMP_THREADS, block_began, kernel_began;
static uintptr_t own_stack;

UNCHECKED static size_t shadow_bytes(const Region &r) { return (r.bytes / WORD + 1) * sizeof(Shadow); }

UNCHECKED static void close()
{
    for (; n_regions; regions[--n_regions] = {})
        if (const Region &region = regions[n_regions - 1]; region.shadow)
            munmap(region.shadow, shadow_bytes(region));
}

UNCHECKED static void open(const Stream *stream)
{
    failed = false, backwards = stream->backwards;
    if (stream->n_arrays > MAX_ARRAYS)
        return fault("a kernel has more arrays than are simulated");
    for (; n_regions < stream->n_arrays; n_regions++) {
        const auto &array = stream->arrays[n_regions];
        Region &region = regions[n_regions] = {array.start, array.bytes, nullptr};
        if (array.writable && array.bytes)
            region.shadow = (Shadow *)zeroed_pages(shadow_bytes(region));
    }
}

UNCHECKED_INLINE bool holds(const Region &region, uintptr_t address, uintptr_t size)
{
    return address - region.start < region.bytes && address + size <= region.start + region.bytes;
}

UNCHECKED __attribute__((noinline)) static Region *find(uintptr_t address, uintptr_t size)
{
    for (Region *region = regions; region < regions + n_regions; region++)
        if (holds(*region, address, size))
            return recent = region;
    return nullptr;
}

UNCHECKED_INLINE Region *region_of(uintptr_t address, uintptr_t size, bool writes)
{
    Region *region = holds(shared, address, size) ? &shared
                   : holds(*recent, address, size) ? recent : find(address, size);
    if (!region)
        fault("a %s is outside every array", writes ? "write" : "read");
    if (writes && !region->shadow)
        fault("array %d was uploaded, and is written to", (int)(region - regions));
    return region;
}

/* Each block has its own shared memory, so there the stamps of other blocks mean nothing. */
UNCHECKED_INLINE bool races(uint64_t earlier, bool is_shared)
{
    return earlier >= epoch ? earlier != stamp
                            : !is_shared && earlier >= kernel_began && earlier < block_began;
}

template <bool WRITES> UNCHECKED_INLINE void access(uintptr_t address, uintptr_t size)
{
    if (address - own_stack < STACK_BYTES || !running)
        return;
    const Region *region = region_of(address, size, WRITES);
    if (!region->shadow)
        return;
    const bool is_shared = region == &shared;
    Shadow *word = region->shadow + (address - region->start) / WORD;
    for (Shadow *end = word + (size + WORD - 1) / WORD; word < end; word++) {
        if (races(word->write, is_shared) || (WRITES && races(word->read, is_shared)))
            fault("there is a race for byte %ld of %s memory", (long)(address - region->start),
                  is_shared ? "shared" : "an array in global");
        if (WRITES)
            word->write = stamp;
        else  /* A read that is not in order with this one must stay on record. */
            word->read = races(word->read, is_shared) ? word->read | SEVERAL : stamp;
    }
}
