/* A plan describes a graph's nodes. Rounds mostly repeat one, so it is written once. */
#pragma once

#include <stdio.h>

#include "round.h"

/* Differs, short of chance, between graphs whose plans differ. */
uint64_t plan_fingerprint(struct round *round);

void plan_write(const struct round *round, FILE *out);
