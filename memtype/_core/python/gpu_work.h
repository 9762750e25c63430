/* Asks a GPU's driver whether a stream or an event is done, and blocks until it is. The GIL is
 * held. */
#ifndef MT_GPU_WORK_H
#define MT_GPU_WORK_H

#include "waiting.h"

/* Both have the same results as mt_wait. A stream is skipped if `waiter` has waited for it. */
int mt_wait_for_event(mt_waiter *waiter, const mt_work *event);
int mt_wait_for_stream(mt_waiter *waiter, const mt_work *stream);

/* Whether the stream is being captured into a graph. */
bool mt_is_captured(const mt_work *stream);

#endif
