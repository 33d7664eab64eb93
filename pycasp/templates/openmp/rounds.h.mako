/* ---- Sums that are the same at any thread count -----------------------------------------------
 * Each slice is summed into a slot of its own. After a round of slices, the threads share out the
 * components and fold the slots in order, in double. Slices do not depend on the threads, so
 * neither does any sum. The including template defines Pass, with `jobs` and `slices`, and:
 *
 *   slot_bytes(pass, job)         the size of a slot, in whole cache lines
 *   sum_slice(pass, slice, slot)  adds to a slot that starts at 0, and returns a total
 *   fold(pass, job, m, slot)      adds component m's part of a slot to the results */

enum { ROUND_BYTES = 1 << 20, MIN_SLICES_PER_THREAD = 4 };

typedef struct { int64_t place; double total; } Slot;

/* Adds each job's total to `totals`. Returns false if there is no memory for a round. */
static bool sum_in_rounds(const Pass *pass, double *totals)
{
    const Slice *slices = pass->slices.each;
    const int64_t n = pass->slices.count, threads = pass->slices.threads;
    Slot *slots = allocate(n * sizeof(Slot));
    int64_t bytes = 0;
    for (int64_t s = 0, first = 0, used = 0; slots && s < n; s++) {
        const int64_t size = slot_bytes(pass, slices[s].job) + CACHE_LINE;
        const bool even = (s - first) % threads == 0;
        if (used + size > ROUND_BYTES && even && s - first >= MIN_SLICES_PER_THREAD * threads)
            first = s, used = 0;
        slots[s].place = used;  /* So a round starts wherever the place is 0. */
        bytes = larger(bytes, used += size);
    }
    char *memory = slots ? allocate(bytes) : NULL;

    #pragma omp parallel num_threads(threads)
    for (int64_t first = 0, end; memory && first < n; first = end) {
        for (end = first + 1; end < n && slots[end].place > 0;)
            end++;

        #pragma omp for schedule(dynamic)
        for (int64_t s = first; s < end; s++) {
            memset(memory + slots[s].place, 0, slot_bytes(pass, slices[s].job));
            slots[s].total = sum_slice(pass, slices[s], memory + slots[s].place);
        }

        for (int64_t a = first, b; a < end; a = b) {
            const int64_t job = slices[a].job;
            for (b = a + 1; b < end && slices[b].job == job;)
                b++;
            #pragma omp for schedule(static) nowait
            for (int64_t m = 0; m < pass->jobs[job].n_components; m++)
                for (int64_t s = a; s < b; s++)
                    fold(pass, job, m, memory + slots[s].place);
        }
        if (end < n) {
            #pragma omp barrier
        }
    }

    const bool done = memory;
    for (int64_t s = 0; done && s < n; s++)
        totals[slices[s].job] += slots[s].total;
    free(slots);
    free(memory);
    return done;
}
