<%page args="qualifier"/>\
/* ---- Boundaries: ${boundary} */

/* How far the taps reach. */
% for side, distance in reach.items():
#define ${side} ((int64_t)${distance})
% endfor

/* The index that stands for i on an axis of n elements, or -1 for the constant. */
${qualifier} int64_t within(int64_t i, int64_t n)
{
    if (i >= 0 && i < n)
        return i;
% if boundary == "constant":
    return -1;
% elif boundary == "clamp":
    return i < 0 ? 0 : n - 1;
% else:
    const int64_t period = ${"n" if boundary == "repeat" else "larger(2 * n - 2, 1)"};
    if (i < -period || i >= 2 * period)
        i %= period;
    i += i < 0 ? period : i >= period ? -period : 0;
    return i < n ? i : period - i;
% endif
}
