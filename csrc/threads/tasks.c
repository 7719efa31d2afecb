#include <stdatomic.h>

#include "threads/fp_mode.h"
#include "threads/tasks.h"

enum { MAX_SHARES = 64 };

/* A seat starts on its own share, so it streams through memory and meets the same data at each
 * step. Then it helps with the others, whose owners may be late or absent. */
typedef struct {
    fo_task *task;
    void *context;
    int share_count;
    struct {
        _Alignas(64) atomic_ptrdiff_t next;
        ptrdiff_t end;
    } shares[MAX_SHARES];
} job;

static void claim_tasks(void *argument, int seat)
{
    job *j = argument;
    for (int turn = 0; turn < j->share_count; turn++) {
        const int share = (seat + turn) % j->share_count;
        const ptrdiff_t end = j->shares[share].end;
        /* Reading first keeps the threads from all writing to each finished share. */
        for (ptrdiff_t task; j->shares[share].next < end && (task = j->shares[share].next++) < end;)
            j->task(j->context, task, seat);
    }
}

static void claim_tasks_in_mode(void *argument, int seat)
{
    const fp_mode previous = get_fp_mode();
    set_fp_mode(KERNEL_FP_MODE);
    claim_tasks(argument, seat);
    set_fp_mode(previous);
}

void fo_run_tasks(const fo_executor *executor, int seats, ptrdiff_t count, fo_task *task,
                  void *context)
{
    job j;
    j.task = task;
    j.context = context;
    j.share_count = seats < MAX_SHARES ? seats : MAX_SHARES;
    for (int share = 0; share < j.share_count; share++) {
        atomic_init(&j.shares[share].next, count * share / j.share_count);
        j.shares[share].end = count * (share + 1) / j.share_count;
    }
    if (seats == 1)
        claim_tasks(&j, 0);
    else
        executor->run(executor, seats, claim_tasks_in_mode, &j);
}
