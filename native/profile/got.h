/* Redirects the calls that loaded libraries make to a function, by rewriting their global offset
 * tables. Where there is no ELF it finds nothing. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

typedef struct {
    const char *name;
    void *stand_in; /* NULL to count the callers and change nothing */
    void *real;     /* set by got_redirect */
    size_t callers; /* the same; the slots that now lead to the stand-in */
} Redirect;

/* Call it again to catch libraries loaded since. */
void got_redirect(Redirect *redirects, size_t count);
void got_restore(Redirect *redirects, size_t count);

/* A number that grows whenever a library is loaded. */
unsigned long long got_generation(void);
