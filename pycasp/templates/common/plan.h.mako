<%page args="qualifier"/>\
/* ---- The pieces of a reduction ----------------------------------------------------------------
 * The values are (outer, length, inner), and the middle axis is reduced. A piece is `group` of the
 * outer indices, a slice of `rows` of the length, and `columns` of the inner indices. */

enum { SUM, MIN, MAX };

typedef struct { int64_t outer, length, inner, group, rows, columns; } Plan;
typedef struct {
    int64_t first, last, top, bottom, left, slice;
    int columns;
    int rows_at_once, outers_at_once;  /* What fills a tile with values that are consecutive. */
} Piece;

${qualifier} Piece piece_of(Plan plan, int64_t number)
{
    const int64_t chunks = (plan.inner + plan.columns - 1) / plan.columns;
    const int64_t slices = (plan.length + plan.rows - 1) / plan.rows;
    Piece p;
    p.left = number % chunks * plan.columns;
    p.columns = smaller(plan.columns, plan.inner - p.left);
    p.slice = number / chunks % slices;
    p.top = p.slice * plan.rows;
    p.bottom = smaller(p.top + plan.rows, plan.length);
    p.first = number / chunks / slices * plan.group;
    p.last = smaller(p.first + plan.group, plan.outer);
    p.rows_at_once = smaller(larger(TILE / plan.inner, 1), p.bottom - p.top);
    p.outers_at_once = larger(TILE / (plan.length * plan.inner), 1);
    return p;
}

${qualifier} float identity(int kind) { return kind == SUM ? 0 : kind == MIN ? INFINITY : -INFINITY; }
