/* The calls that gpu_work.c makes into a GPU's driver. Each vendor's `_waiting` extension fills in
 * the table. The calls return 0 or the driver's error. The constants below have the same values in
 * CUDA and HIP. */
#ifndef MT_GPU_CALLS_H
#define MT_GPU_CALLS_H

#include <stdbool.h>

#define MT_GPU_CALLS_CAPSULE "memtype.gpu_calls"

enum { MT_GPU_NO_SUCH_DEVICE = 101, MT_GPU_NOT_READY = 600, MT_GPU_CAPTURE_IMPLICIT = 906 };
enum { MT_GPU_UNUSED = -1 }; /* from `enter`: nothing has been queued on that device */
enum { MT_GPU_RELAXED_CAPTURE = 2, MT_GPU_EVENT_WITHOUT_TIMING = 2 };
enum { MT_GPU_NON_BLOCKING = 1, MT_GPU_PER_THREAD_STREAM = 2 }; /* a flag, and a handle */

typedef struct {
    const char *vendor;
    /* Makes a stream's context current. A default stream belongs to `device`, or to the thread's
     * current device if `device` is -1. After a success, pass the value in *undo to `leave`. */
    int (*enter)(void *stream, int device, int *undo);
    void (*leave)(int undo);
    int (*exchange_capture_mode)(int *mode);
    int (*is_capturing)(void *stream, int *status);
    int (*stream_flags)(void *stream, unsigned *flags);
    int (*query_stream)(void *stream);
    int (*create_event)(void **event, unsigned flags);
    int (*record_event)(void *event, void *stream);
    int (*query_event)(void *event);
    int (*destroy_event)(void *event);
    int (*clear_last_error)(void); /* NULL if a failed call leaves no error to clear */
} mt_gpu_calls;

/* Handles 0 and 1 mean a device's default stream. Handle 2 means the per-thread default stream. */
static inline bool mt_is_default_stream(const void *stream) { return (unsigned long)stream <= 2; }

#endif
