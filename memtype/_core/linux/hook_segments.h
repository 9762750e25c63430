/* The System V segments that are attached. shmdt is given only an address, so the length is noted
 * at shmat. Every function but mt_segments_note_existing runs inside the hook. */
#ifndef MT_HOOK_SEGMENTS_H
#define MT_HOOK_SEGMENTS_H

#include "hook_code.h"

/* The size that a segment was made with, or 0 if that cannot be read. */
uint64_t mt_segment_size(long id);

/* Notes a segment that has just been attached. Returns its length, or 0 if that cannot be read. */
uint64_t mt_segment_note(long id, uint64_t address);

/* Forgets the segment at an address. Returns the length that was noted, or 0. */
uint64_t mt_segment_forget(uint64_t address);

/* For a segment that was not noted, reads /proc/self/maps to find the length that shmdt would
 * unmap. Returns MT_USER_TOP if that file cannot be read. */
uint64_t mt_segment_look_up(uint64_t address);

/* Notes the segments that were attached before the hooks were installed. */
void mt_segments_note_existing(void);

#endif
