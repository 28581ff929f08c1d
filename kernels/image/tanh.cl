// A driver that computes tanh from exp gives NaN once that overflows. Past 10 the result rounds to 1 anyway.

KERNEL void image_tanh(uint count, global float *restrict out, global const float *restrict x) {
    uint i = get_global_id(0);
    if (i < count) out[i] = fabs(x[i]) > 10.0f ? copysign(1.0f, x[i]) : tanh(x[i]);
}
