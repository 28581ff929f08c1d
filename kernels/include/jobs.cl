// A token's turn at one of its experts is a visit, and has a slot: a row in each of the experts' scratch buffers.
//
// A job is what one item of a product takes: COUNT neighbouring slots of one expert, whose inputs start at TOKEN.

#define JOB_EXPERT(jobs, job) (jobs)[4 * (job)]
#define JOB_TOKEN(jobs, job) (jobs)[4 * (job) + 1]
#define JOB_SLOT(jobs, job) (jobs)[4 * (job) + 2]
#define JOB_COUNT(jobs, job) (jobs)[4 * (job) + 3]

INLINE void set_job(global int *jobs, int job, int expert, int token, int slot, int count) {
    JOB_EXPERT(jobs, job) = expert;
    JOB_TOKEN(jobs, job) = token;
    JOB_SLOT(jobs, job) = slot;
    JOB_COUNT(jobs, job) = count;
}
