// Starts every program. The host defines GROUP, the work-group's size, which is a power of two.

#ifdef FP16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#endif
#if defined(SUBGROUPS) && defined(cl_khr_subgroups)
#pragma OPENCL EXTENSION cl_khr_subgroups : enable
#endif

#define KERNEL kernel __attribute__((reqd_work_group_size(GROUP, 1, 1)))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

#define DIV_UP(a, b) (((a) + (b) - 1) / (b))
#define ROUND_UP(a, b) (DIV_UP(a, b) * (b))

INLINE float sum4(float4 v) { return dot(v, (float4)(1.0f)); }
INLINE float sum8(float8 v) { return sum4(v.lo + v.hi); }

// Sixteen values are four vectors. Joining vectors into wider ones crashes Oclgrind's --uninitialized.
#define EACH_QUAD UNROLL for (int q = 0; q < 4; q++)

INLINE float sum16(const float4 *v) { return sum4((v[0] + v[1]) + (v[2] + v[3])); }

INLINE float peak16(const float4 *v) {
    float4 four = fmax(fmax(fabs(v[0]), fabs(v[1])), fmax(fabs(v[2]), fabs(v[3])));
    return fmax(fmax(four.x, four.y), fmax(four.z, four.w));
}

// Eight f16 values. Loading them as integers makes it one 16-byte load on every driver.
INLINE float8 widen(uint4 bits) { return vload_half8(0, (const half *)&bits); }

INLINE float logistic(float x) { return 1.0f / (1.0f + exp(-x)); }
