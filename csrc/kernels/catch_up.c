/* The steps of an average during which its weights had no gradient, taken all at once. */
#include "kernels/dither.h"
#include "kernels/kernels.h"
#include "kernels/storage.h"

FO_INLINE vec caught_up(const char *weight, fo_format format, const char *average, fraction gain)
{
    const vec p = vec_load(weight, 0, format), mean = vec_load(average, 0, REAL_FORMAT);
    return gain.share == 1 ? p : gain.share == 0 ? mean : move_towards(mean, p, gain);
}

void FO_FOR_PRECISION(fo_catch_up)(const fo_run *run, double share, int64_t t, int target)
{
    const fraction gain = target == FO_AVERAGE ? average_gain(share, t) : (fraction){share, 0};
    const fo_format format = run->formats[FO_WEIGHT], target_format = run->formats[target];
    const int size = fo_format_size(format), target_size = fo_format_size(target_format);
    const char *const weight = run->data[FO_WEIGHT], *const average = run->data[FO_AVERAGE];
    char *const to = run->data[target];

    ptrdiff_t at = 0;
    for (; at + LANES <= run->length; at += LANES) {
        const vec x = caught_up(weight + at * size, format, average + at * sizeof(real), gain);
        vec_store_nearest(to, at, target_format, x);
    }
    const ptrdiff_t rest = run->length - at;
    if (rest) {
        vec_tail p, mean;
        tail_read(&p, weight + at * size, rest * size);
        tail_read(&mean, average + at * sizeof(real), rest * sizeof(real));
        vec_store_nearest(p.bytes, 0, target_format, caught_up(p.bytes, format, mean.bytes, gain));
        tail_write(&p, to + at * target_size, rest * target_size);
    }
}
