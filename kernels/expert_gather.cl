// Copies each slot's token, as `prepare` left it, so that an expert's tokens are neighbours: a group for each slot.
// Slots beyond `count` are read only by the idle part of a job.

KERNEL void expert_gather(int count, int from_stride, int to_stride, int spans, int record,
                          global const int *restrict tokens, global const uint4 *restrict from,
                          global uint4 *restrict to) {
    int slot = GROUP_X, token = tokens[min(slot, count - 1)];
    for (int span = ITEM; span < spans; span += GROUP)
        for (int i = 0; i < record; i++)
            to[span * to_stride + slot * record + i] = from[span * from_stride + token * record + i];
}
