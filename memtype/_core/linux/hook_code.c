#include "hook_code.h"

#include <stdio.h>
#include <sys/utsname.h>

bool mt_kernel_is_before(int major, int minor)
{
    struct utsname kernel;
    int running[2] = {0, 0};
    if (!uname(&kernel))
        sscanf(kernel.release, "%d.%d", &running[0], &running[1]);
    return running[0] < major || (running[0] == major && running[1] < minor);
}

#if defined(__x86_64__)
MT_IN_HOOK long mt_raw_call(long number, long a, long b, long c, long d, long e, long f)
{
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e, r9 __asm__("r9") = f;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

#elif defined(__aarch64__)
MT_IN_HOOK long mt_raw_call(long number, long a, long b, long c, long d, long e, long f)
{
    register long x8 __asm__("x8") = number, x0 __asm__("x0") = a, x1 __asm__("x1") = b;
    register long x2 __asm__("x2") = c, x3 __asm__("x3") = d, x4 __asm__("x4") = e;
    register long x5 __asm__("x5") = f;
    __asm__ volatile("svc #0"
                     : "+r"(x0)
                     : "r"(x8), "r"(x1), "r"(x2), "r"(x3), "r"(x4), "r"(x5)
                     : "memory");
    return x0;
}

#else
#include <unistd.h>

/* This architecture has no hooks to bypass, so libc's syscall() will do. */
long mt_raw_call(long number, long a, long b, long c, long d, long e, long f)
{
    int saved = errno;
    long result = syscall(number, a, b, c, d, e, f);
    result = result == -1 ? -errno : result;
    errno = saved;
    return result;
}
#endif
