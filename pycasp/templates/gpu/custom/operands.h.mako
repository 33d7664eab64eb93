/* ---- Operands, which `openmp/custom/operands.h.mako` describes ----------------------------- */

enum { TILE = THREADS };

typedef struct {
    GLOBAL const real *x[${n_inputs}], *captured;
    GLOBAL const int64_t *layouts;
    int layout_columns;
} Inputs;

/* An input that is row-major, or one number, has one axis, and so needs no division. */
DEVICE real element(GLOBAL const real *x, GLOBAL const int64_t *layout, int64_t position)
{
    int64_t offset = layout[0];
    GLOBAL const int64_t *axis = layout + 2;
    for (int64_t left = layout[1]; left > 1; left--, axis += 2) {
        offset += position % axis[0] * axis[1];
        position /= axis[0];
    }
    return x[offset + position * axis[1]];
}

#define INPUT(k) element(in->x[k], in->layouts + k * in->layout_columns, position)
