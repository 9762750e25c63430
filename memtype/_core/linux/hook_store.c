#include "hook_store.h"

#if MT_CAN_HOOK
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Has the kernel make the store, so that a read-only page gives -EFAULT and not SIGSEGV.
 *
 * read() and its relatives may copy byte by byte, and another thread could then run half an
 * instruction. get_robust_list writes one word with one store. That word is the value last passed
 * to set_robust_list, which accepts any value. */
static long store_through_kernel(uint8_t *at, uint64_t word)
{
    long own_list, size;
    long failure = mt_raw_call(SYS_get_robust_list, 0, (long)&own_list, (long)&size, 0, 0, 0);
    if (failure || (failure = mt_raw_call(SYS_set_robust_list, word, size, 0, 0, 0, 0)))
        return failure;
    failure = mt_raw_call(SYS_get_robust_list, 0, (long)at, (long)&size, 0, 0, 0);
    mt_raw_call(SYS_set_robust_list, own_list, size, 0, 0, 0, 0);
    return failure;
}

void mt_store_code(uint8_t *at, const void *bytes, size_t size, int protection)
{
    /* The store writes a whole word of 8 bytes: the new bytes, and their neighbours unchanged. That
     * word must not cross a 16-byte boundary, so it may have to begin before `at`. */
    size_t offset = (uintptr_t)at % 16 > 8 ? (uintptr_t)at % 16 - 8 : 0;
    if ((uintptr_t)at % 8 + size <= 8)
        offset = (uintptr_t)at % 8; /* aarch64 needs the word to be aligned */
    uint8_t *place = at - offset;
    uint64_t word;
    memcpy(&word, place, sizeof word);
    memcpy((uint8_t *)&word + offset, bytes, size);

    /* Until mprotect is hooked, another patcher can make the page read-only again at any time. If
     * the store faults, make the page writable and try again. */
    uint64_t page_size = getpagesize(), page = (uintptr_t)place & -page_size;
    long failure;
    while ((failure = store_through_kernel(place, word)) == -EFAULT)
        if (mt_protect((mt_range){page, page + page_size}, protection | PROT_WRITE))
            return;
    if (failure) { /* an emulator may lack the robust-list calls */
        typedef uint64_t unaligned __attribute__((aligned(1), may_alias));
        *(volatile unaligned *)place = word;
    }
}
#endif
