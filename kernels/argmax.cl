// The index of each row's first largest value, or -1 if any value is not finite.

REDUCTION(float, group_max, sub_group_reduce_max, fmax)
REDUCTION(int, group_min, sub_group_reduce_min, min)

KERNEL void argmax(int size, global const float4 *restrict logits, global int *restrict ids) {
    local float values[GROUP];
    local int indices[GROUP];
    logits += get_group_id(0) * DIV_UP(size, 32) * 8;
    float4 best = -INFINITY;
    int4 where = 0, broken = 0;
    // Eight loads at a time, with no branch between them. Seeing the last vector again changes nothing.
    for (int next = get_local_id(0); next < DIV_UP(size, 4); next += 8 * GROUP)
        UNROLL for (int n = 0; n < 8; n++) {
            int i = min(next + n * GROUP, DIV_UP(size, 4) - 1);
            float4 v = logits[i];
            int4 index = 4 * i + (int4)(0, 1, 2, 3), inside = index < size, better = inside & (v > best);
            broken |= inside & ((as_int4(v) & 0x7F800000) == 0x7F800000);
            best = select(best, v, better);
            where = select(where, index, better);
        }
    float top = group_max(fmax(fmax(best.x, best.y), fmax(best.z, best.w)), values);
    where = select((int4)(INT_MAX), where, best == top) | broken;
    int id = group_min(min(min(where.x, where.y), min(where.z, where.w)), indices);
    if (get_local_id(0) == 0) ids[get_group_id(0)] = id;
}
