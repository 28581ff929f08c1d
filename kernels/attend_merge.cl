// Joins the `count` stretches that attend_one left in `parts`: a group for each head.

KERNEL void attend_merge(ATTENTION_PARAMETERS) {
    int head = get_group_id(0), stride = size + 2;
    parts += head * count * stride;
    float top = -FLT_MAX;
    for (int part = 0; part < count; part++) top = fmax(top, parts[part * stride + size]);
    for (int i = get_local_id(0); i < size; i += GROUP) {
        float sum = 0.0f, total = 0.0f;
        for (int part = 0; part < count; part++) {
            float fade = exp2(parts[part * stride + size] - top);
            sum += fade * parts[part * stride + i];
            total += fade * parts[part * stride + size + 1];
        }
        EMIT(first, head, i, sum / total);
    }
}
