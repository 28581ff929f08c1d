// Chooses a token's experts: a group for each token of a piece that starts at row `first`.
//
// It writes a job for each of the token's `chosen` visits, whose slot is its own number until expert_sort moves it.

#define PLUS(a, b) ((a) + (b))
REDUCTION(float, group_sum, sub_group_reduce_add, PLUS)
REDUCTION(float, group_max, sub_group_reduce_max, fmax)

// An integer in the floats' order. Even NaN has a place in it, so every rank is some expert's.
INLINE int ordered(float x) { return as_int(x) < 0 ? as_int(x) ^ INT_MAX : as_int(x); }

KERNEL void expert_route(int first, int experts, int chosen, int sigmoid, float least_sum,
                         global const float *restrict logits, global const float *restrict bias,
                         global const float *restrict scales, global int *restrict visits,
                         global float *restrict weights) {
    local float scratch[GROUP], scores[MOST_EXPERTS];
    local int keys[MOST_EXPERTS], best[MOST_CHOSEN];
    int id = ITEM, token = GROUP_X;
    logits += (first + token) * ROUND_UP(experts, 32);

    float peak = -FLT_MAX, total = 0.0f;
    for (int e = id; e < experts; e += GROUP) peak = fmax(peak, logits[e]);
    peak = group_max(peak, scratch);
    for (int e = id; e < experts; e += GROUP) total += power_of_two(M_LOG2E_F * (logits[e] - peak));
    total = group_sum(total, scratch);
    for (int e = id; e < experts; e += GROUP) {
        float score = sigmoid ? logistic(logits[e]) : power_of_two(M_LOG2E_F * (logits[e] - peak)) / total;
        scores[e] = score;
        keys[e] = ordered(bias ? score + bias[e] : score);
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int e = id; e < experts; e += GROUP) {
        int key = keys[e], rank = 0;
        for (int other = 0; other < experts; other++) rank += other < e ? keys[other] >= key : keys[other] > key;
        if (rank < chosen) best[rank] = e;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    for (int rank = id; rank < chosen; rank += GROUP) {
        int visit = token * chosen + rank, expert = best[rank];
        float sum = 0.0f;
        for (int other = 0; other < chosen; other++) sum += scores[best[other]];
        weights[visit] = scores[expert] / fmax(sum, least_sum) * scales[expert];
        set_job(visits, visit, expert, token, visit, 1);
    }
}
