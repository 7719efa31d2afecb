/* LAMB's loop. */
#include "whole_rules/lamb_kernels.h"
#include "whole_rules/chunk_loops.h"

static void measure_adam(const fo_plan *plan, const fo_run *run, double sums[2], fo_chunk *spare)
{
    const adam_coefficients c = body_of(plan)->adam;
    measure_as(RULE_adam, adam_usual_slots, &c, plan, run, sums, spare);
}

const fo_lamb_kernels FO_FOR_PRECISION(fo_lamb_kernels) = {measure_adam};
