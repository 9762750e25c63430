#include "kernel_numbers.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

uint64_t mt_kernel_number(const char *folder, const char *name, const char *key, uint64_t absent)
{
    char path[PATH_MAX + 32], line[128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return absent;
    unsigned long number = absent;
    size_t length = strlen(key);
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, key, length) && sscanf(line + length, "%lu", &number) == 1)
            break;
    fclose(file);
    return number;
}
