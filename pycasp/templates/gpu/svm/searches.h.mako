/* ---- Searches ---------------------------------------------------------------------------------
 * A key is a value with its position written over its lowest bits, so a search is a plain maximum. */

#define NO_KEY DOUBLE_OF(-((int64_t)1 << 52))  /* Minus infinity, whose position is 0. */

typedef struct { double key, gradient, beta; real diagonal, with_i; } Candidate;

DEVICE Candidate candidate(double key, double gradient, double beta, real diagonal, real with_i)
{
    const Candidate made = {key, gradient, beta, diagonal, with_i};
    return made;
}

DEVICE double key_of(double value, int position) { return DOUBLE_OF((BITS_OF(value) & -LONGEST) | position); }
DEVICE int position_of(Candidate c) { return BITS_OF(c.key) & (LONGEST - 1); }

#ifdef SHUFFLE_XOR
typedef struct { Candidate of_warps[WARPS]; } Search;

/* Leaves each warp's best candidate for `winner`, and returns whether any thread voted. */
DEVICE bool search(LOCAL Search *s, Candidate own, bool vote)
{
    double most = own.key;
    UNROLL for (int apart = WARP / 2; apart; apart /= 2) {
        const double other = SHUFFLE_XOR(most, apart);
        most = other > most ? other : most;
    }
    if (most == NO_KEY ? lane() == 0 : most == own.key)
        s->of_warps[warp()] = own;
    return BARRIER_OR(vote);
}
#else
typedef struct { Candidate of_warps[WARPS]; double keys[THREADS]; int votes[THREADS], warp_votes[WARPS]; } Search;

DEVICE bool search(LOCAL Search *s, Candidate own, bool vote)
{
    s->keys[thread()] = own.key, s->votes[thread()] = vote;
    BARRIER();
    double most = own.key;
    for (int k = 0; k < WARP; k++)
        most = fmax(most, s->keys[warp() * WARP + k]), vote |= s->votes[warp() * WARP + k];
    if (most == NO_KEY ? lane() == 0 : most == own.key)
        s->of_warps[warp()] = own, s->warp_votes[warp()] = vote;
    BARRIER();
    for (int w = 0; w < WARPS; w++)
        vote |= s->warp_votes[w];
    return vote;
}
#endif

/* Its key is NO_KEY if there was none. */
DEVICE Candidate winner(LOCAL const Search *s)
{
    int best = 0;
    double most = s->of_warps[0].key;
    UNROLL for (int w = 1; w < WARPS; w++) {
        const double key = s->of_warps[w].key;
        best = key > most ? w : best, most = key > most ? key : most;
    }
    return s->of_warps[best];
}
