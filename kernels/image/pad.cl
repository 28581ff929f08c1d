// Zeros around `x`.

KERNEL void image_pad(uint count, global float *restrict out, global const float *restrict x, FOUR(from), FOUR(to),
                      FOUR(before)) {
    uint i = get_global_id(0);
    if (i >= count) return;
    // A place before the start wraps around to one past the end.
    uint4 at = place(i, VECTOR(to)) - VECTOR(before);
    out[i] = at.x < from0 && at.y < from1 && at.z < from2 && at.w < from3 ? x[index_of(at, VECTOR(from))] : 0.0f;
}
