/* Making, testing and releasing guards. pieces.h says what a guard is. */
#ifndef MT_GUARD_H
#define MT_GUARD_H

#include "host_miss.h"
#include "pieces.h"

/* guard.c */

/* Tests the pieces under [first, last]. */
mt_verdict mt_guard_test(mt_guard *guard, uint64_t first, uint64_t last, mt_purpose purpose);
/* Checks the stamp of every piece that has one, even if the guard has already ended. Afterwards
 * guard->freed includes each piece whose stamp has changed. */
void mt_guard_test_stamps(mt_guard *guard);
/* The guard's owner gets no notification after this call. A NULL guard is ignored. */
void mt_guard_release(mt_guard *guard);

/* The callback that a piece's file mark calls when the file loses pages. */
bool mt_piece_lost_file_pages(void *piece, uint64_t first, uint64_t last, bool certain);

/* vouch.c: as in mt_services. */
int mt_vouch(mt_cache *cache, uint64_t first, uint64_t last, const mt_guard_terms *terms,
             mt_guard **out, const char **reason, struct _object **error);
mt_guard *mt_guard_for_keep(mt_cache *cache, uint64_t first, uint64_t last, bool host,
                            const mt_guard_terms *terms);

#endif
