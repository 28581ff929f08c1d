// Gives each expert's visits neighbouring slots, and cuts those into jobs of up to `size`: a group for each expert.
//
// An expert whose slots start at s has the jobs from s / size + expert on, which is always room enough. What it leaves
// over is empty jobs, so the host knows their number without looking: count / size + experts.

KERNEL void expert_sort(int count, int size, global int *visits, global int *restrict tokens, global int *restrict jobs) {
    local int earlier[GROUP], own[GROUP];
    int id = ITEM, expert = GROUP_X, share = DIV_UP(count, GROUP);
    int from = id * share, to = min(from + share, count), below = 0, equal = 0;
    for (int visit = from; visit < to; visit++) {
        below += JOB_EXPERT(visits, visit) < expert;
        equal += JOB_EXPERT(visits, visit) == expert;
    }
    earlier[id] = below;
    own[id] = equal;
    barrier(CLK_LOCAL_MEM_FENCE);

    int start = 0, length = 0, before = 0;
    ROLLED for (int other = 0; other < UNSEEN(GROUP); other++) {
        start += earlier[other];
        length += own[other];
        before += other < id ? own[other] : 0;
    }
    for (int visit = from, slot = start + before; visit < to; visit++)
        if (JOB_EXPERT(visits, visit) == expert) {
            tokens[slot] = JOB_TOKEN(visits, visit);
            JOB_SLOT(visits, visit) = slot++;
        }
    for (int job = id; job <= (start + length) / size - start / size; job += GROUP) {
        int slot = start + job * size;
        set_job(jobs, start / size + expert + job, expert, slot, slot, max(min(length - job * size, size), 0));
    }
}
