/* Tests that the hooks see this process's munmap, madvise, free and similar calls. */
#ifndef MT_HOOK_SELF_TEST_H
#define MT_HOOK_SELF_TEST_H

/* The name of a function whose call the hooks missed, or that could not be tried. NULL if the test
 * passed. Only one thread may call this at a time. */
const char *mt_unheard_route(void);

#endif
