/* Notices when a mapped file loses pages.
 *
 * Another process can truncate the file or punch a hole in it, with no system call in our process.
 * Both change the file's ctime. But the ctime also changes on a write, a chmod, or the first store
 * to a page. So the ctime only says when to look, and the file's shadow (file_shadow.h) says which
 * pages were lost.
 *
 * Everything here is safe on any thread and needs no GIL. Call these functions with no lock
 * held. */
#ifndef MT_FILES_H
#define MT_FILES_H

#include "mappings.h"

/* A watch on some pages of a file. */
typedef struct mt_file_mark mt_file_mark;

/* A callback for the lost pages at [first, last]. It runs on whichever thread finds the loss, and
 * never after the mark has been dropped. It must not call any function of this header. `certain` is
 * false if the pages may have stayed: the kernel also empties the shadow when it reclaims a page of
 * a file on disk, or swaps. If the callback returns false, it is not called again. */
typedef bool (*mt_file_listener)(void *context, uint64_t first, uint64_t last, bool certain);

/* Watches the addresses [first, last] of a mapping, and faults their pages in. Call it before the
 * pages are registered. `writes` says whether the registration may write to them. Returns NULL, or
 * the reason why the pages cannot be watched, as text that lasts as long as the process. */
const char *mt_file_mark_take(const mt_mapping *mapping, uint64_t first, uint64_t last, bool writes,
                              mt_file_listener listener, void *context, mt_file_mark **out);

/* Looks for lost pages among the addresses [first, last], and calls the listener if there are any.
 * It costs one fstat while the file does not change. */
void mt_file_mark_test(mt_file_mark *mark, uint64_t first, uint64_t last);

/* Ends a mark. Dropping a file's last mark closes the file, so that its storage can be freed. NULL
 * is ignored. */
void mt_file_mark_drop(mt_file_mark *mark);

/* Tests every mark, with one fstat for each file that has not changed. */
void mt_files_sweep(void);

#endif
