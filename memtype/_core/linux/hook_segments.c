#include "hook_segments.h"

#include <string.h>
#include <sys/shm.h>

#include "hook_maps.h"
#include "mappings.h"

/* A hash table of words. The high bits of each word are an address, and the low bits are a length,
 * both in units of 4 KiB. A segment is left out if it is too large for a word, or if its bucket is
 * full. */
#define GRAIN 4096u
#define LENGTH_BITS 28
#define BUCKET_BITS 10
#define BUCKET_SIZE 8

static _Atomic uint64_t buckets[1 << BUCKET_BITS][BUCKET_SIZE];

MT_IN_HOOK static _Atomic uint64_t *bucket_of(uint64_t address)
{
    return buckets[address / GRAIN * 0x9e3779b97f4a7c15u >> (64 - BUCKET_BITS)];
}

MT_IN_HOOK static void insert(uint64_t address, uint64_t length)
{
    uint64_t grains = (length + GRAIN - 1) / GRAIN;
    if (address >= MT_USUAL_TOP || !grains || grains >> LENGTH_BITS)
        return;
    _Atomic uint64_t *bucket = bucket_of(address);
    for (int index = 0; index < BUCKET_SIZE; index++) {
        uint64_t none = 0;
        if (atomic_compare_exchange_strong(&bucket[index], &none,
                                           address / GRAIN << LENGTH_BITS | grains))
            return;
    }
}

/* mt_segments_note_existing may have noted several lengths for one address. This forgets them all
 * and returns the longest, so that no freed page is missed. */
MT_IN_HOOK uint64_t mt_segment_forget(uint64_t address)
{
    _Atomic uint64_t *bucket = bucket_of(address);
    uint64_t longest = 0;
    for (int index = 0; index < BUCKET_SIZE; index++) {
        uint64_t word = atomic_load(&bucket[index]), length = word % (1u << LENGTH_BITS) * GRAIN;
        if (word && word >> LENGTH_BITS == address / GRAIN &&
            atomic_compare_exchange_strong(&bucket[index], &word, 0) && length > longest)
            longest = length;
    }
    return longest;
}

MT_IN_HOOK uint64_t mt_segment_size(long id)
{
    struct shmid_ds segment;
    return mt_raw_call(SYS_shmctl, id, IPC_STAT, (long)&segment, 0, 0, 0) ? 0 : segment.shm_segsz;
}

static bool mremap_shows_huge_pages;

__attribute__((constructor)) static void read_kernel_version(void)
{
    mremap_shows_huge_pages = !mt_kernel_is_before(5, 16);
}

/* The length that /proc/self/maps gives for a segment of this size, or 0 if it cannot be read. */
MT_IN_HOOK MT_APART static uint64_t length_in_maps(uint64_t base, uint64_t size)
{
    mt_maps maps;
    mt_maps_open(&maps);
    while (mt_maps_next(&maps) && maps.range.end < base + size)
        ;
    mt_maps_close(&maps);
    if (maps.got < 0 || !maps.range.end)
        return 0;
    /* The program may have unmapped the segment's end. */
    bool has_end = maps.got && maps.offset < size && maps.range.start - base == maps.offset;
    return has_end ? maps.range.end - base : size;
}

/* The length of a segment that is attached at `base`, or 0 if it cannot be read. It exceeds the
 * segment's size if the kernel has rounded that up to huge pages. `mapped` is the start of any
 * mapping of the segment, since the program may have unmapped the one at `base`. */
MT_IN_HOOK static uint64_t length_of(long id, uint64_t base, uint64_t mapped)
{
    uint64_t size = mt_segment_size(id);
    if (mt_longest_mapping(base, size) == size)
        return size;
    return mremap_shows_huge_pages ? mt_round_up(size, mt_huge_page_at(mapped) ?: 1)
                                   : length_in_maps(base, size);
}

MT_IN_HOOK uint64_t mt_segment_note(long id, uint64_t address)
{
    uint64_t length = length_of(id, address, address);
    mt_segment_forget(address); /* an earlier segment here may have been removed by munmap */
    insert(address, length);
    return length;
}

/* shmdt unmaps each mapping whose offset in the segment equals its distance from `address`. */
MT_IN_HOOK uint64_t mt_segment_look_up(uint64_t address)
{
    uint64_t length = 0;
    mt_maps maps;
    mt_maps_open(&maps);
    while (mt_maps_next(&maps))
        if (maps.range.start >= address && maps.range.start - address == maps.offset)
            length = maps.range.end - address;
    mt_maps_close(&maps);
    bool read_all = !maps.got && maps.range.end;
    return read_all ? length : MT_USER_TOP;
}

/* If the mapping is a System V segment, adds its length to the table. A length already in the table
 * for that address stays too, since it may belong to a segment that another thread has just
 * attached there. */
static bool note_if_segment(const mt_mapping *mapping, void *unused)
{
    (void)unused;
    /* A segment's mapping shows the segment's id as its inode number. */
    uint64_t base = mapping->first - mapping->offset;
    if (mapping->shared && !strncmp(mapping->name, "/SYSV", 5))
        insert(base, length_of(mapping->inode, base, mapping->first));
    return true;
}

void mt_segments_note_existing(void)
{
    struct shm_info system;
    if (shmctl(0, SHM_INFO, (struct shmid_ds *)&system) >= 0 && system.used_ids)
        mt_mappings_walk(0, UINT64_MAX, note_if_segment, NULL);
}
