// How each weight type becomes codes, a scale and a minimum.
//
// Rows are interleaved in tiles of TILE, so that neighbouring items read neighbouring bytes. A
// tile holds one block of each row after another: first WORDS planes of 16-byte words, the
// block's codes, then planes of 16-bit values, the rest of its bytes in their file order. A single
// such byte has a plane of bytes. Before the first tile lie the BOOK_WORDS words of the type's codebook.
//
// A block is BLOCK_UNITS units. A unit is two runs of 16 weights that share their words, and
// whose columns lie GAP runs apart. Weight = scale * (code - BIAS) + min, where a code is the
// low WIDTH bits of a byte.
//
// A span is two runs that lie side by side: the 32 columns that share a scale in the prepared input.

#define TILE 32
#define BLOCK_WORDS (TILE * WORDS + TILE * TAIL_BYTES / 16)

// The row is `lane + next` of its tile. Where an item takes PAIRS of rows, their tails come in one load.
#ifdef IMAGES
#define AND_IMAGE , read_only image1d_buffer_t image
#define WEIGHTS weights, image
#define WORD(i) read_imageui(image, (int)(block + ((i) + odd) * TILE + lane + next))
#else
#define AND_IMAGE
#define WEIGHTS weights
#define WORD(i) AT(uint4, weights, 16 * (block + (i) * TILE + lane))[odd * TILE + next]
#endif
#define TAIL_AT(type, i) AT(type, weights, 16 * (block + WORDS * TILE) + 2 * (lane + (i) * TILE))
#ifdef PAIRS
#define TAIL(i) (TAIL_AT(uint, i)[next / 2] >> next % 2 * 16 & 0xFFFF)
#else
#define TAIL(i) ((uint)TAIL_AT(ushort, i)[next])
#endif
#if defined(cl_khr_fp16) && (defined(INTEGER_DOT) || defined(FP16))
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define TAIL_HALF(i) ((float)as_half((ushort)TAIL(i)))
#else
#define TAIL_HALF(i) vload_half(next, TAIL_AT(half, i))
#endif
#define TAIL_BYTE(i) (TAIL((i) / 2) >> (i) % 2 * 8 & 0xFF)

// The byte with the run's own number, where GAP is 4. Both runs of a span have one tail.
#define RUN_BYTE (TAIL(run_index(u, second) / 2) >> odd * 8 & 0xFF)

#define BYTES 0x01010101u
#define MASK(width) ((1u << (width)) - 1)
#define BITS(word, shift, width) ((word) >> (uint)(shift) & MASK(width) * BYTES)
// In each byte, `width` bits of `low` with those of `high` above them. Only a dot product minds the bits beyond WIDTH.
#ifdef INTEGER_DOT
#define JOIN(low, width, high) (BITS(low, 0, width) | BITS(high, 0, WIDTH - (width)) << (width))
#else
#define JOIN(low, width, high) (((low) & MASK(width) * BYTES) | ((high) << (width) & ~(MASK(width) * BYTES)))
#endif

#if defined(F32) || defined(F16) || defined(BF16)
#define FLOATS
#endif

#if defined(Q2_K) || defined(Q3_K) || defined(Q6_K) || defined(IQ2_XS) || defined(IQ2_S)
#define SCALE_FOR_EACH_RUN
#endif

#if defined(Q2_K) || defined(Q3_K)
#define GAP 4
#elif defined(Q4_K) || defined(Q5_K)
#define GAP 2
#else
#define GAP 1
#endif

// Which sixteen columns run `second` (0 or 1) of a unit multiplies.
INLINE uint run_index(uint unit, uint second) { return unit / GAP * 2 * GAP + unit % GAP + second * GAP; }

// Spans are taken in the order of their words, so that two which share words follow each other.
#define SPANS_OF_A_WORD (GAP == 1 ? 1 : 2)
#define SPAN_INDEX(span) (GAP == 4 ? (span) / 4 * 4 + (0x3120 >> (span) % 4 * 4 & 3) : (span))

// Moves bits 4q to 4q + 3 to the lowest bit of a byte each.
INLINE uint spread(uint bits, int q) { return (bits >> 4 * q & 15u) * 0x00204081u; }

// The IQ4 value of each byte's code, plus 128: a tree of selections, since a table would diverge.
INLINE uint iq4_values(uint codes) {
#define EITHER(bit, clear, set) bitselect(clear, set, BITS(codes, bit, 1) * 255u)
#define OF_FOUR(a, b, c, d) EITHER(1, EITHER(0, a * BYTES, b * BYTES), EITHER(0, c * BYTES, d * BYTES))
    return EITHER(3, EITHER(2, OF_FOUR(1, 24, 45, 63), OF_FOUR(79, 93, 106, 118)),
                  EITHER(2, OF_FOUR(129, 141, 153, 166), OF_FOUR(181, 197, 217, 241)));
}

// Turns 128 + x into 128 - x in the bytes whose lowest bit of `signs` is set.
INLINE uint with_signs(uint codes, uint signs) { return (codes ^ (signs & BYTES) * 255u) + (signs & BYTES); }

// Twice the value of each byte's four-bit float, plus 128. Its magnitudes are 0 to 4, 6, 8 and 12.
INLINE uint fp4_values(uint codes) {
    uint large = BITS(codes, 2, 1), largest = large & codes & codes >> 1;
    return with_signs((BITS(codes, 0, 3) | 128 * BYTES) + (codes & 3 * large) + 2 * largest, codes >> 3);
}

// Seven signs, and the eighth that makes an even number of them negative.
INLINE uint made_even(uint seven) { return (seven & 127) | popcount(seven & 127) << 7; }

// Where a row's tile starts, in words.
INLINE uint tile_of(uint row, uint units) { return row / TILE * (units / BLOCK_UNITS) * BLOCK_WORDS; }

// Where GAP is over 1, `unit` is even and `odd` is added to it. The words of the two then lie at a constant distance.
#define RUN_PARAMETERS                                                                                 \
    global const uint4 *weights AND_IMAGE, uint tile, uint lane, uint next, uint unit, uint odd, uint second
#define RUN_OF_UNIT(unit, second) (unit) / SPANS_OF_A_WORD * SPANS_OF_A_WORD, (unit) % SPANS_OF_A_WORD, second
#if GAP == 1
#define RUN_OF_SPAN(span, side) span, 0, side
#elif GAP == 2
#define RUN_OF_SPAN(span, side) (span) / 2 * 2, side, (span) % 2
#else
// Or else LLVM finds a reversal of three bits, which Oclgrind lacks.
#define RUN_OF_SPAN(span, side) (span) / 2 * 2, side, UNSEEN((span) % 2)
#endif
#define LOCATE_RUN                                                                                     \
    uint block = BOOK_WORDS + tile + unit / BLOCK_UNITS * BLOCK_WORDS;                                 \
    uint u = unit % BLOCK_UNITS, r = run_index(u, second) + odd;

// For each type: CODES makes four codes from parts `low` and `high` of words LOW and HIGH; SCALE and MIN are a run's.
// What a type leaves out has the default below.
#define NIBBLE (4 * second)
#define CRUMB ((u & 2) + NIBBLE)
#if defined(Q4_0)
#define WIDTH 4
#define BIAS 8
#define CODES low >> NIBBLE
#elif defined(Q4_1)
#define WIDTH 4
#define CODES low >> NIBBLE
#define MIN TAIL_HALF(1)
#elif defined(Q5_0)
#define WIDTH 5
#define BIAS 16
#define CODES JOIN(low >> NIBBLE, 4, spread(TAIL(1 + r), q))
#elif defined(Q5_1)
#define WIDTH 5
#define CODES JOIN(low >> NIBBLE, 4, spread(TAIL(2 + r), q))
#define MIN TAIL_HALF(1)
#elif defined(Q8_0)
#define WIDTH 8
#define BIAS 128
#define LOW r
#define CODES low ^ 128 * BYTES
#elif defined(IQ4_NL)
#define WIDTH 8
#define BIAS 128
#define CODES iq4_values(low >> NIBBLE)
#elif defined(IQ4_XS)
#define WIDTH 8
#define BIAS 128
#define LOW u
#define CODES iq4_values(low >> NIBBLE)
#define SCALE TAIL_HALF(0) * ((int)((TAIL(2 + u / 4) >> u % 4 * 4 & 15) | (TAIL(1) >> 2 * u & 3) << 4) - 32)
#elif defined(Q2_K)
#define WIDTH 2
#define LOW u / 4 * 2
#define CODES low >> CRUMB
#define SCALE TAIL_HALF(8) * (RUN_BYTE & 15)
#define MIN -TAIL_HALF(9) * (RUN_BYTE >> 4)
#elif defined(Q3_K)
#define WIDTH 3
#define BIAS 4
#define LOW 2 + u / 4 * 2
#define HIGH 0
#define CODES JOIN(low >> CRUMB, 2, high >> r / 2)
#define SIX_BITS ((TAIL_BYTE(r % 8) >> r / 8 * 4 & 15) | (TAIL_BYTE(8 + r % 4) >> r / 4 * 2 & 3) << 4)
#define SCALE TAIL_HALF(6) * ((int)SIX_BITS - 32)
#elif defined(Q4_K) || defined(Q5_K)
#ifdef Q4_K
#define WIDTH 4
#define LOW u
#define CODES low >> NIBBLE
#else
#define WIDTH 5
#define LOW 2 + u
#define HIGH 0
#define CODES JOIN(low >> NIBBLE, 4, high >> r / 2)
#endif
// The six-bit scales and minimums of both runs at once, a byte each.
INLINE uint six_bits(uint u, uint first, uint rest) {
    return u < 4 ? BITS(first, 0, 6) : BITS(rest | (rest & 0xF0F0) << 12, 0, 4) | BITS(first, 6, 2) << 4;
}
#define SIX_BITS six_bits(u, TAIL(2 + u / 2 % 2) | TAIL(4 + u / 2 % 2) << 16, TAIL(6 + u / 2 % 2))
#define SCALE TAIL_HALF(0) * (SIX_BITS >> 8 * second & 63)
#define MIN -TAIL_HALF(1) * (SIX_BITS >> (8 * second + 16) & 63)
#elif defined(Q6_K)
#define WIDTH 6
#define BIAS 32
#define LOW u
#define HIGH 8 + u / 2
// The upload has regrouped its bits, and a run's high ones are all in one part.
#define HIGH_PART(q) (u % 2 ? PART(high, 2 + second) : PART(high, second))
#define CODES BITS(low, NIBBLE, 4) | ((q == 3 ? high >> 2 : high << (4 - 2 * q)) & 0x30 * BYTES)
#define SCALE TAIL_HALF(8) * as_char((uchar)(TAIL(u) >> 8 * second))
#elif defined(MXFP4)
#define WIDTH 8
#define BIAS 128
#define CODES fp4_values(low >> NIBBLE)
#define SCALE 0.5f * as_float((uint)AT(uchar, weights, 16 * (block + TILE) + lane)[next] << 23)
#elif defined(Q1_0) || defined(Q2_0)
// The upload has regrouped their bits, so that a byte has one weight of each run.
#define WIDTH 2
#define BIAS 1
#ifdef Q1_0
#define CODES BITS(low, r, 1) << 1
#else
#define CODES low >> 2 * r
#endif
#elif BOOK_WORDS
// ENTRY is the place of four magnitudes in the codebook. SIGNS has the signs of eight weights. A run's scale is an
// odd multiple of a PORTION of the block's, and the lowest nibble of STEPS says which.
#define WIDTH 8
#define BIAS 128
#define CODES with_signs(AT(uint, weights, 4 * (ENTRY))[0], spread(SIGNS, q % 2))
#define SCALE TAIL_HALF(0) * mad((float)((STEPS) & 15), 2 * PORTION, PORTION)
#define BYTE_OF(tail, index) (TAIL(tail) >> (index) * 8 & 255)
#define PACKED_SIGNS(tail) made_even((TAIL(tail) | TAIL((tail) + 1) << 16) >> (14 * second + q / 2 * 7))
#if defined(IQ2_XXS)
#define ENTRY 2 * BYTE_OF(1 + 4 * u + second, q / 2) + q % 2
#define SIGNS PACKED_SIGNS(3 + 4 * u)
#define STEPS TAIL(4 + 4 * u) >> 12
#elif defined(IQ2_XS)
#define ENTRY 2 * (TAIL(1 + 2 * r + q / 2) & 511) + q % 2
#define SIGNS made_even(TAIL(1 + 2 * r + q / 2) >> 9)
#define STEPS TAIL(33 + u / 2) >> r % 4 * 4
#elif defined(IQ2_S)
#define ENTRY 2 * (BYTE_OF(1 + r, q / 2) | (TAIL(33 + u / 2) >> (r % 4 * 4 + q / 2 * 2) & 3) << 8) + q % 2
#define SIGNS BYTE_OF(17 + r, q / 2)
#define STEPS TAIL(37 + u / 2) >> r % 4 * 4
#elif defined(IQ3_XXS)
#define ENTRY BYTE_OF(1 + 2 * r + q / 2, q % 2)
#define SIGNS PACKED_SIGNS(33 + 2 * u)
#define STEPS TAIL(34 + 2 * u) >> 12
#define PORTION 0.25f
#else
#define ENTRY BYTE_OF(1 + 2 * r + q / 2, q % 2) | (TAIL(33 + u / 2) >> (r % 4 * 4 + q) & 1) << 8
#define SIGNS BYTE_OF(37 + r, q / 2)
#define STEPS TAIL(53 + u / 4) >> u % 4 * 4
#define PORTION 1.0f
#endif
#ifndef PORTION
#define PORTION 0.125f
#endif
#else
#define SCALE 1.0f
#endif

#ifndef BIAS
#define BIAS 0
#endif
#ifndef LOW
#define LOW 0
#endif
#ifndef HIGH
#define HIGH LOW
#endif
#ifndef HIGH_PART
#define HIGH_PART(q) PART(high, q)
#endif
#ifndef SCALE
#define SCALE TAIL_HALF(0)
#endif
#ifdef MIN
#define HAS_MIN
#else
#define MIN 0.0f
#endif

// A run's scale and minimum, in a vector as wide as those that they meet.
typedef float4 Scales;

INLINE Scales run_scales(RUN_PARAMETERS) {
    LOCATE_RUN
    return (Scales)(SCALE, MIN, 0.0f, 0.0f);
}

// `run_codes` gives a run's Codes, and `unscaled` its weights 4q to 4q + 3, before the scale and the minimum.
#ifdef FLOATS

typedef global const uint4 *Codes;

INLINE Codes run_codes(RUN_PARAMETERS) {
    LOCATE_RUN
    return &WORD(WORDS / 2 * r);
}

INLINE float4 unscaled(Codes words, int q) {
#if defined(F32)
    return as_float4(words[q * TILE]);
#elif defined(F16)
    return widen((global const uint2 *)words, q / 2 * 2 * TILE + q % 2);
#else
    uint2 bits = ((global const uint2 *)words)[q / 2 * 2 * TILE + q % 2];
    return as_float4((uint4)(bits.x << 16, bits.x & 0xFFFF0000u, bits.y << 16, bits.y & 0xFFFF0000u));
#endif
}

#else

typedef uint4 Codes;

INLINE uint four_codes(RUN_PARAMETERS, uint low, uint high, int q) {
    LOCATE_RUN
    return CODES;
}

INLINE Codes run_codes(RUN_PARAMETERS) {
    LOCATE_RUN
    uint4 low = WORD(LOW), high = WORD(HIGH);
#define FOUR_CODES(q) four_codes(WEIGHTS, tile, lane, next, unit, odd, second, PART(low, q), HIGH_PART(q), q)
    return (uint4)(FOUR_CODES(0), FOUR_CODES(1), FOUR_CODES(2), FOUR_CODES(3));
}

// GPUs convert integers slowly, but a code set into the mantissa of a power of two costs one subtraction. With
// the power in a register rather than a literal, masking and setting are one step.
#define CODE(bytes, bit)                                                                               \
    (as_float(((bytes) & MASK(WIDTH) << (bit)) | UNSEEN((150 - (bit)) << 23)) - \
     (float)((1 << 23 >> (bit)) + BIAS))

INLINE float4 unscaled(Codes codes, int q) {
    uint bytes = PART(codes, q);
    return (float4)(CODE(bytes, 0), CODE(bytes, 8), WIDTH < 8 ? CODE(bytes, 16) : CODE(bytes >> 16, 0),
                    CODE(bytes >> 16, 8));
}

#endif
