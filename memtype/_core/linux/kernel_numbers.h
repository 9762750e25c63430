/* Reads numbers from the kernel's text files, such as /proc/meminfo and those of a cgroup. */
#ifndef MT_KERNEL_NUMBERS_H
#define MT_KERNEL_NUMBERS_H

#include <stdint.h>

/* Returns the number after `key` in the file `folder`/`name`, from the first line that begins with
 * `key` and a number. Returns `absent` if there is no such line, or the file cannot be read. Do not
 * call it inside a hook. */
uint64_t mt_kernel_number(const char *folder, const char *name, const char *key, uint64_t absent);

#endif
