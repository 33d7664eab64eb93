/* ---- Tensor cores -----------------------------------------------------------------------------
 * A warp adds the product of 16 rows and 8 columns to its sums, as PTX's `mma` does. Lane 4 g + t has
 * two words of each of rows g and g + 8 and of column g, which meet those of the same t. Its sums
 * are those of its two rows with columns 2 t and 2 t + 1. */

static inline unsigned tf32_of(float x) { return __builtin_bit_cast(unsigned, x) + 0x1000 & ~0x1FFF; }

/* A float16 has the bits of a float32 that is 2^112 times as small, even if it is subnormal. */
static inline unsigned float16_of(float first, float second)
{
    auto narrow = [](float x) {
        const unsigned bits = __builtin_bit_cast(unsigned, x * 0x1p-112f) + 0x1000;
        return bits >> 16 & 0x8000 | bits >> 13 & 0x7FFF;
    };
    return narrow(first) | narrow(second) << 16;
}

UNCHECKED_INLINE float from_float16(unsigned bits)
{
    return __builtin_bit_cast(float, (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13) * 0x1p112f;
}

template <bool IS_HALF>
UNCHECKED static void multiply_add(float *upper, float *lower, const unsigned *a_upper,
                                   const unsigned *a_lower, const unsigned *b)
{
    static float factors[3][sim::WARP * 4];
    const int lane = sim::places[sim::OF_THREAD].x % sim::WARP;
    const unsigned *given[] = {a_upper, a_lower, b};
    sim::wait(sim::IN_WARP, __LINE__, 0);
    for (int side = 0; side < 3; side++)
        for (int k = 0; k < 4; k++) {
            const unsigned word = given[side][k / 2];
            factors[side][4 * lane + k] = IS_HALF ? from_float16(word >> k % 2 * 16)
                                        : k % 2 ? 0 : __builtin_bit_cast(float, word & ~0x1FFF);
        }
    sim::wait(sim::IN_WARP, __LINE__, 0);
    for (int j = 0; j < 2; j++)
        for (int k = 0; k < 16; k++) {
            const float weight = factors[2][16 * (lane % 4 * 2 + j) + k];
            upper[j] += factors[0][lane / 4 * 16 + k] * weight;
            lower[j] += factors[1][lane / 4 * 16 + k] * weight;
        }
}

#define multiply_add_tf32 multiply_add<false>
#define multiply_add_float16 multiply_add<true>
#define rough_tanh tanh

