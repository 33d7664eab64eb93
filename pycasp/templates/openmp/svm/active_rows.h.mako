/* ---- Rows for the solver ------------------------------------------------------------------- */

static void fetch(const Task *task, Solver *s, const int64_t *positions, int count)
{
    bring_in(&task->source, &s->cache, positions, count);
    s->work += count * s->n * (features(&task->source.x) + APPLY_WORK) / 8;
}

/* Brings in the row of active variable k, with those that are likeliest to be wanted next. */
static void fetch_likeliest(const Task *task, Solver *s, int64_t k)
{
    const Active *a = &s->active;
    const int most = batch_size(&task->source, &s->cache);
    const double top = a->gradient[s->i], middle = (top + s->least) / 2;
    int64_t positions[CHUNK] = {a->position[k]};
    double scores[CHUNK] = {__builtin_inf()}, to_beat = 0;
    int count = 1;
    for (int64_t other = 0; most > 1 && other < a->count; other++) {
        const double score = violation(a, other, middle, middle);
        if (score <= to_beat || other == k || s->cache.slot_of[a->position[other]] >= 0)
            continue;
        int place = count < most ? count++ : most - 1;
        for (; place > 1 && scores[place - 1] < score; place--) {
            scores[place] = scores[place - 1];
            positions[place] = positions[place - 1];
        }
        scores[place] = score;
        positions[place] = a->position[other];
        to_beat = count == most ? scores[most - 1] : 0;
    }
    fetch(task, s, positions, count);
}

/* The kernel values of active variable k with each active variable. */
static const real *active_row(const Task *task, Solver *s, int64_t k)
{
    const Active *a = &s->active;
    if (s->packed_at[k] >= 0)
        return s->packed + s->packed_at[k];
    if (s->cache.slot_of[a->position[k]] < 0)
        fetch_likeliest(task, s, k);
    const real *whole = look_up(&s->cache, a->position[k]);
    if (a->count == s->n)
        return whole;
    real *row = s->packed + (s->packed_at[k] = s->packed_used);
    s->packed_used += round_up(a->count, STRIDE);
    for (int64_t other = 0; other < a->count; other++)
        row[other] = whole[a->position[other]];
    for (int64_t other = a->count; other % STRIDE; other++)
        row[other] = 0;
    return row;
}

/* Brings every gradient up to date with one more of the variables that have moved. */
static void catch_up(const Task *task, Solver *s)
{
    while (s->next_sync < s->n && s->beta[s->next_sync] == s->synced[s->next_sync])
        s->next_sync++;
    if (s->next_sync == s->n) {
        activate_all(task, s);
        s->next_review = s->steps + 1;
        return;
    }
    const int64_t p = s->next_sync++;
    if (s->cache.slot_of[p] < 0) {
        int64_t positions[CHUNK];
        int count = 0;
        for (int64_t q = p; q < s->n && count < batch_size(&task->source, &s->cache); q++)
            if (s->beta[q] != s->synced[q] && s->cache.slot_of[q] < 0)
                positions[count++] = q;
        fetch(task, s, positions, count);
    }
    const real *row = look_up(&s->cache, p);
    const double change = s->beta[p] - s->synced[p];
    for (int64_t k = 0; k < s->n; k += DOUBLES)
        *(dvec *)(s->gradient + k) -= change * widen(row + k);
    s->work += s->n;
}
