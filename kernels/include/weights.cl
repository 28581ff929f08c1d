// How each weight type becomes codes, a scale and a minimum.
//
// Rows are interleaved in tiles of TILE, so that neighbouring items read neighbouring bytes. A
// tile holds one block of each row after another: first WORDS planes of 16-byte words, the
// block's codes, then TAILS planes of 16-bit values, the rest of its bytes in their file order.
//
// A block is BLOCK_UNITS units. A unit is two runs of 16 weights that share their words, and
// whose columns lie GAP runs apart. Weight = scale * (code - BIAS) + min, where a code is the
// low WIDTH bits of a byte.

#define TILE 32
#define BLOCK_WORDS (TILE * WORDS + TILE * TAILS / 8)

#ifdef IMAGES
#define AND_IMAGE , read_only image1d_buffer_t image
#define WEIGHTS weights, image
#define WORD(i) read_imageui(image, (int)(block + (i) * TILE + lane))
#else
#define AND_IMAGE
#define WEIGHTS weights
#define WORD(i) weights[block + (i) * TILE + lane]
#endif
#define TAIL(i) ((uint)((global const ushort *)(weights + block + WORDS * TILE))[(i) * TILE + lane])
#define TAIL_BYTE(i) (TAIL((i) / 2) >> (i) % 2 * 8 & 0xFF)
#define TAIL_HALF(i) vload_half((i) * TILE + lane, (global const half *)(weights + block + WORDS * TILE))

#define BYTES 0x01010101u
#define MASK(width) ((1u << (width)) - 1)
#define BITS(word, shift, width) ((word) >> (uint)(shift) & MASK(width) * BYTES)
// In each byte, `width` bits of `low` with those of `high` above them.
#define JOIN(low, width, high) (((low) & MASK(width) * BYTES) | ((high) << (width) & ~(MASK(width) * BYTES)))

#if defined(Q2_K) || defined(Q3_K) || defined(Q6_K)
#define GAP 4
#elif defined(Q4_K) || defined(Q5_K)
#define GAP 2
#else
#define GAP 1
#endif

#if defined(Q4_1) || defined(Q5_1) || defined(Q2_K) || defined(Q4_K) || defined(Q5_K)
#define HAS_MIN
#endif

// Which sixteen columns run `second` (0 or 1) of a unit multiplies.
INLINE uint run_index(uint unit, uint second) { return unit / GAP * 2 * GAP + unit % GAP + second * GAP; }

// Moves each of sixteen bits to the lowest bit of a byte.
INLINE uint4 spread(uint bits) { return ((uint4)(bits) >> (uint4)(0, 4, 8, 12) & 15u) * 0x00204081u; }

// The IQ4 value of each byte's code, plus 128: a tree of selections, since a table would diverge.
INLINE uint4 iq4_values(uint4 codes) {
    const uint values[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};
    uint4 choice[16];
    UNROLL for (int i = 0; i < 16; i++) choice[i] = values[i] * BYTES;
    UNROLL for (int bit = 0; bit < 4; bit++) {
        uint4 mask = BITS(codes, bit, 1) * 255u;
        UNROLL for (int i = 0; i < 8; i++)
            if (i < 8 >> bit) choice[i] = bitselect(choice[2 * i], choice[2 * i + 1], mask);
    }
    return choice[0];
}

typedef struct {
#if defined(F32) || defined(F16) || defined(BF16)
    uint4 floats[WORDS / 2];
#else
    uint4 codes;
#endif
    float scale, min;
    // 0, though the compiler cannot tell.
    uint zero;
} Run;

INLINE Run load_run(global const uint4 *weights AND_IMAGE, uint units, uint row, uint unit, uint second) {
    uint block = (row / TILE * (units / BLOCK_UNITS) + unit / BLOCK_UNITS) * BLOCK_WORDS, lane = row % TILE;
    uint u = unit % BLOCK_UNITS, r = run_index(u, second), nibble = 4 * second;
    Run run;
    run.scale = 1.0f;
    run.min = 0.0f;
    run.zero = get_global_offset(0);
#if defined(F32) || defined(F16) || defined(BF16)
    UNROLL for (int i = 0; i < WORDS / 2; i++) run.floats[i] = WORD(WORDS / 2 * r + i);
#elif defined(Q4_0)
#define WIDTH 4
#define BIAS 8
    run.codes = WORD(0) >> nibble;
    run.scale = TAIL_HALF(0);
#elif defined(Q4_1)
#define WIDTH 4
#define BIAS 0
    run.codes = WORD(0) >> nibble;
    run.scale = TAIL_HALF(0);
    run.min = TAIL_HALF(1);
#elif defined(Q5_0)
#define WIDTH 5
#define BIAS 16
    run.codes = JOIN(WORD(0) >> nibble, 4, spread(TAIL(1 + r)));
    run.scale = TAIL_HALF(0);
#elif defined(Q5_1)
#define WIDTH 5
#define BIAS 0
    run.codes = JOIN(WORD(0) >> nibble, 4, spread(TAIL(2 + r)));
    run.scale = TAIL_HALF(0);
    run.min = TAIL_HALF(1);
#elif defined(Q8_0)
#define WIDTH 8
#define BIAS 128
    run.codes = WORD(r) ^ 128 * BYTES;
    run.scale = TAIL_HALF(0);
#elif defined(IQ4_NL)
#define WIDTH 8
#define BIAS 128
    run.codes = iq4_values(WORD(0) >> nibble);
    run.scale = TAIL_HALF(0);
#elif defined(IQ4_XS)
#define WIDTH 8
#define BIAS 128
    run.codes = iq4_values(WORD(u) >> nibble);
    run.scale = TAIL_HALF(0) * ((int)((TAIL(2 + u / 4) >> u % 4 * 4 & 15) | (TAIL(1) >> 2 * u & 3) << 4) - 32);
#elif defined(Q2_K)
#define WIDTH 2
#define BIAS 0
    run.codes = WORD(u / 4 * 2 + u % 2) >> (u & 2) >> nibble;
    run.scale = TAIL_HALF(8) * (TAIL_BYTE(r) & 15);
    run.min = -TAIL_HALF(9) * (TAIL_BYTE(r) >> 4);
#elif defined(Q3_K)
#define WIDTH 3
#define BIAS 4
    run.codes = JOIN(WORD(2 + u / 4 * 2 + u % 2) >> (u & 2) >> nibble, 2, WORD(u % 2) >> r / 2);
    uint low = TAIL_BYTE(r % 8) >> r / 8 * 4 & 15, high = TAIL_BYTE(8 + r % 4) >> r / 4 * 2 & 3;
    run.scale = TAIL_HALF(6) * ((int)(low | high << 4) - 32);
#elif defined(Q4_K) || defined(Q5_K)
#define BIAS 0
#ifdef Q4_K
#define WIDTH 4
    run.codes = WORD(u) >> nibble;
#else
#define WIDTH 5
    run.codes = JOIN(WORD(2 + u) >> nibble, 4, WORD(u % 2) >> r / 2);
#endif
    // The six-bit scales and minimums of both runs at once, a byte each.
    uint low = TAIL(2 + u / 2 % 2) | TAIL(4 + u / 2 % 2) << 16, rest = TAIL(6 + u / 2 % 2);
    uint six = u < 4 ? BITS(low, 0, 6) : BITS(rest | (rest & 0xF0F0) << 12, 0, 4) | BITS(low, 6, 2) << 4;
    six >>= 8 * second;
    run.scale = TAIL_HALF(0) * (six & 63);
    run.min = -TAIL_HALF(1) * (six >> 16 & 63);
#elif defined(Q6_K)
#define WIDTH 6
#define BIAS 32
    run.codes = JOIN(WORD(u) >> nibble, 4, WORD(8 + u / 4 * 2 + u % 2) >> (u & 2) >> nibble);
    run.scale = TAIL_HALF(8) * as_char((uchar)TAIL_BYTE(r));
#endif
    return run;
}

// GPUs convert integers slowly, but a code set into the mantissa of a power of two costs one
// subtraction. With the power in a register rather than a literal, masking and setting are one step.
#define CODE(bytes, bit) \
    (as_float(((bytes) & MASK(WIDTH) << (bit)) | (run.zero + ((150 - (bit)) << 23))) - \
     (float)((1 << 23 >> (bit)) + BIAS))

// Weights 4q to 4q + 3 of a run, before its scale and minimum.
INLINE float4 unscaled(Run run, int q) {
#if defined(F32)
    return as_float4(run.floats[q]);
#elif defined(F16)
    float8 eight = widen(run.floats[q / 2]);
    return q % 2 ? eight.hi : eight.lo;
#elif defined(BF16)
    ushort8 eight = as_ushort8(run.floats[q / 2]);
    return as_float4(convert_uint4(q % 2 ? eight.hi : eight.lo) << 16);
#else
    uint bytes = q == 0 ? run.codes.x : q == 1 ? run.codes.y : q == 2 ? run.codes.z : run.codes.w;
    return (float4)(CODE(bytes, 0), CODE(bytes, 8), WIDTH < 8 ? CODE(bytes, 16) : CODE(bytes >> 16, 0),
                    CODE(bytes >> 16, 8));
#endif
}
