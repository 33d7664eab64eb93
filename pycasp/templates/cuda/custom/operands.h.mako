/* ---- Operands, which `openmp/custom/operands.h.mako` describes ----------------------------- */

constexpr int TILE = ${tile};
static_assert(TILE == THREADS, "a block works out one tile at a time");

struct Operand { const real *data; const int64_t *layout; };
struct Inputs { Operand x[${n_inputs}]; const real *captured; };

static Operand operand(real_array x, index_array layouts, int k)
{
    return {x.data, layouts.data + k * layouts.columns};
}

/* An input that is row-major, or one number, has one axis, and so needs no division. */
DEVICE real element(Operand x, int64_t position)
{
    int64_t offset = x.layout[0];
    const int64_t *axis = x.layout + 2;
    for (int64_t left = x.layout[1]; left > 1; left--, axis += 2) {
        offset += position % axis[0] * axis[1];
        position /= axis[0];
    }
    return x.data[offset + position * axis[1]];
}

#define INPUT(k) element(in.x[k], position)
