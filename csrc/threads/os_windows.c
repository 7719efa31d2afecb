#include <limits.h>
#include <process.h>
#include <stdlib.h>
#include <windows.h>

#include "threads/os.h"

struct fo_thread {
    HANDLE handle, wakes;
    void (*main)(void *), *argument;
};

static unsigned __stdcall enter(void *thread)
{
    const fo_thread *self = thread;
    self->main(self->argument);
    return 0;
}

bool fo_thread_start(fo_thread **thread, void (*main)(void *), void *argument)
{
    if (!(*thread = malloc(sizeof **thread)))
        return false;
    const HANDLE wakes = CreateSemaphoreW(NULL, 0, MAXLONG, NULL);
    **thread = (fo_thread){.wakes = wakes, .main = main, .argument = argument};
    if (wakes && ((*thread)->handle = (HANDLE)_beginthreadex(NULL, 0, enter, *thread, 0, NULL)))
        return true;
    if (wakes)
        CloseHandle(wakes);
    free(*thread);
    return false;
}

void fo_thread_sleep(fo_thread *self) { WaitForSingleObject(self->wakes, INFINITE); }

void fo_thread_wake(fo_thread *thread) { ReleaseSemaphore(thread->wakes, 1, NULL); }

/* A thread's mask covers one processor group, of at most 64 CPUs. */
int fo_get_affinity(fo_affinity *mask)
{
    GROUP_AFFINITY group = {0};
    const bool known = GetThreadGroupAffinity(GetCurrentThread(), &group) && group.Mask;
    *mask = (fo_affinity){{group.Mask, group.Group}};
    return known ? __builtin_popcountll(group.Mask) : INT_MAX;
}

void fo_thread_set_affinity(fo_thread *thread, const fo_affinity *mask, int excluded_cpu)
{
    (void)excluded_cpu; /* always -1, as fo_current_cpu is */
    const GROUP_AFFINITY group = {.Mask = mask->words[0], .Group = (WORD)mask->words[1]};
    SetThreadGroupAffinity(thread->handle, &group, NULL);
}

int fo_current_cpu(void) { return -1; }

void fo_yield(void) { SwitchToThread(); }

int64_t fo_nanoseconds(void)
{
    LARGE_INTEGER ticks, per_second;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&per_second);
    return (int64_t)(1e9 * (double)ticks.QuadPart / (double)per_second.QuadPart);
}

bool fo_on_fork(void (*reset)(void))
{
    (void)reset; /* Windows does not fork. */
    return true;
}

void *fo_allocate(size_t bytes) { return malloc(bytes); }
