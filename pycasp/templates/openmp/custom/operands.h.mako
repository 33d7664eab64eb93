/* ---- Operands ---------------------------------------------------------------------------------
 * The elements of a result are numbered in order. Each input is a vector with a row of `layouts`:
 * where its element 0 is, how many axes it has, and their lengths and strides, the fastest first.
 * An axis along which it is broadcast has a stride of 0. */

enum { N_INPUTS = ${n_inputs}, TILE = ${tile}, MAX_AXES = 64 };

/* Below about this many operations, waking threads costs more than it saves. */
enum { COST = ${cost + 8}, WORTH_THREADS = 1000000 };

typedef struct { int64_t length, stride; } Axis;
typedef struct { const real *data; const Axis *axes; int64_t n_axes; } Operand;

INLINE Operand operand(real_array x, index_array layouts, int k)
{
    const int64_t *layout = layouts.data + k * layouts.columns;
    return (Operand){x.data + layout[0], (const Axis *)(layout + 2), layout[1]};
}

/* The vector from value i on is at `at + (i & moves)`, so one that never changes is stored once. */
typedef struct { const real *at; int64_t moves; } Stream;
typedef struct { _Alignas(CACHE_LINE) real values[TILE + LANES]; } Room;

INLINE vec value_at(Stream stream, int64_t i) { return load(stream.at + (i & stream.moves)); }

/* Up to a tile of elements from `first` on: in place if whole vectors of them are, or in `room`. */
static Stream stream_of(const Operand *x, int64_t first, int count, Room *room)
{
    const Axis *axes = x->axes, inner = axes[0];
    const real *row = x->data;
    int64_t index[MAX_AXES];
    for (int a = 0; a < x->n_axes; a++) {
        index[a] = a + 1 < x->n_axes ? first % axes[a].length : first;
        first = a + 1 < x->n_axes ? first / axes[a].length : 0;
        row += a ? index[a] * axes[a].stride : 0;
    }
    if (inner.stride == 1 && index[0] + round_up(count, LANES) <= inner.length)
        return (Stream){row + index[0], -1};
    if (inner.stride == 0 && index[0] + count <= inner.length) {
        store(room->values, splat(*row));
        return (Stream){room->values, 0};
    }

    real *to = room->values, *const end = to + count;
    for (int64_t column = index[0];; column = 0) {
        const int run = smaller(end - to, inner.length - column);
        const real *from = row + column * inner.stride;
        int i = 0;
        for (; inner.stride == 0 && i < run; i += LANES)
            store(to + i, splat(*from));
        for (; inner.stride == 1 && i + LANES <= run; i += LANES)
            store(to + i, load(from + i));
        for (; i < run; i++)
            to[i] = from[i * inner.stride];
        if ((to += run) == end)
            break;
        int a = 1;
        for (; ++index[a] == axes[a].length; index[a++] = 0)
            row -= (axes[a].length - 1) * axes[a].stride;
        row += axes[a].stride;
    }
    store(end, splat(end[-1]));  /* The last vector's spare lanes. */
    return (Stream){room->values, -1};
}
