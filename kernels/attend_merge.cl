// Joins the stretches that attend_one left in `parts`: a group for each head and row.

KERNEL void attend_merge(ATTENTION_PARAMETERS) {
    int head = GROUP_X, row = bound0 + GROUP_Y;
    float top = -FLT_MAX;
    for (int stretch = 0; stretch < stretches; stretch++) top = fmax(top, PART_OF(row, head, stretch)[HEAD]);
    ROLLED for (int i = ITEM; i < HEAD; i += GROUP) {
        float sum = 0.0f, total = 0.0f;
        for (int stretch = 0; stretch < stretches; stretch++) {
            global const float *part = PART_OF(row, head, stretch);
            float fade = power_of_two(part[HEAD] - top);
            sum += fade * part[i];
            total += fade * part[HEAD + 1];
        }
        EMIT(row, head, i, sum / WITH_SINK(head, total, top));
    }
}
