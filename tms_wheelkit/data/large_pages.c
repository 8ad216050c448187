/* Preloaded, this shows a program the 64 KiB pages of Grace, whatever the kernel's own are. */
#define _GNU_SOURCE
#include <errno.h>
#include <stdint.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE 65536UL
#define ROUNDED(size) (((size) + PAGE - 1) & ~(PAGE - 1))

/* glibc's other names for them. dlsym would allocate, and allocators call these as they start. */
long __sysconf(int);
unsigned long __getauxval(unsigned long);

int getpagesize(void) { return PAGE; }
int __getpagesize(void) { return PAGE; }
unsigned long getauxval(unsigned long type) { return type == AT_PAGESZ ? PAGE : __getauxval(type); }

long sysconf(int name) {
    if (name == _SC_PHYS_PAGES || name == _SC_AVPHYS_PAGES)
        return __sysconf(name) / (PAGE / __sysconf(_SC_PAGESIZE));
    return name == _SC_PAGESIZE ? (long)PAGE : __sysconf(name);
}

static char *map(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    return (char *)syscall(SYS_mmap, address, size, protection, flags, file, offset);
}

/* The latest mapping that was aligned here. Others may be out of line through no fault of the program. */
static struct range { uintptr_t start, size; } latest;

static int splits_latest(void *address) {
    return (uintptr_t)address % PAGE && (uintptr_t)address - latest.start < latest.size;
}

int mprotect(void *address, size_t size, int protection) {
    if (!splits_latest(address))
        return syscall(SYS_mprotect, address, size, protection);
    errno = EINVAL;
    return -1;
}

int munmap(void *address, size_t size) {
    latest.size = 0;
    return syscall(SYS_munmap, address, size);
}

/* A program that was told of large pages counts on getting whole ones. */
void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    if (offset % PAGE || (flags & MAP_FIXED && splits_latest(address))) {
        errno = EINVAL;
        return MAP_FAILED;
    }
    if (address || !size || size > SIZE_MAX / 2 || flags & (MAP_FIXED | MAP_HUGETLB))
        return map(address, size, protection, flags, file, offset);
    size = ROUNDED(size);
    char *room = map(0, size + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (room == MAP_FAILED)
        return room;
    char *start = (char *)ROUNDED((uintptr_t)room);
    if (start > room)
        munmap(room, start - room);
    munmap(start + size, room + PAGE - start);
    char *result = map(start, size, protection, flags | MAP_FIXED, file, offset);
    if (result == MAP_FAILED)
        munmap(start, size);
    else
        latest = (struct range){(uintptr_t)start, size};
    return result;
}

void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));
