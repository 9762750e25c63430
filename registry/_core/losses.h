/* Which of a region's bytes have lost their pages. A region can be wider than a lease on it, and
 * that lease stays valid as long as the lease's own pages remain. The lock is held.
 *
 * A region with RG_LOST has lost the ranges in `losses`, or all its bytes if `losses` is empty. */
#ifndef RG_LOSSES_H
#define RG_LOSSES_H

#include "registry.h"

void rg_add_loss(rg_region *region, rg_span lost); /* sets RG_LOST */
bool rg_has_loss(const rg_region *region, rg_span span);
void rg_free_losses(rg_region *region);

#endif
