/* Preloaded into a build's shells, make and ninja: a program that the kernel cannot run is handed to RUNNER. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <unistd.h>

static int is_foreign(const char *path) {
  Elf64_Ehdr header;
  int file = open(path, O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  int whole = read(file, &header, sizeof header) == sizeof header;
  close(file);
  return whole && !memcmp(header.e_ident, ELFMAG, SELFMAG) && header.e_machine == MACHINE;
}

static int count(char *const argv[]) {
  int n = 0;
  while (argv[n]) n++;
  return n;
}

/* On the stack, since the caller may be between vfork and exec. */
#define REDIRECT(path, argv)                                       \
  char *redirected[count(argv) + 3];                               \
  if (strchr(path, '/') && argv[0] && is_foreign(path)) {          \
    redirected[0] = RUNNER;                                        \
    redirected[1] = (char *)path;                                  \
    memcpy(redirected + 2, argv + 1, count(argv) * sizeof *argv);  \
    path = RUNNER;                                                 \
    argv = redirected;                                             \
  }

#define NEXT(name) static __typeof__(name) *next_##name
NEXT(execve); NEXT(execv); NEXT(execvp); NEXT(posix_spawn); NEXT(posix_spawnp);

__attribute__((constructor)) static void find_next(void) {
#define FIND(name) next_##name = dlsym(RTLD_NEXT, #name)
  FIND(execve); FIND(execv); FIND(execvp); FIND(posix_spawn); FIND(posix_spawnp);
}

int execve(const char *path, char *const argv[], char *const envp[]) {
  REDIRECT(path, argv)
  return next_execve(path, argv, envp);
}

int execv(const char *path, char *const argv[]) {
  REDIRECT(path, argv)
  return next_execv(path, argv);
}

int execvp(const char *path, char *const argv[]) {
  REDIRECT(path, argv)
  return next_execvp(path, argv);
}

int posix_spawn(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
  REDIRECT(path, argv)
  return next_posix_spawn(pid, path, actions, attributes, argv, envp);
}

int posix_spawnp(pid_t *pid, const char *path, const posix_spawn_file_actions_t *actions,
                 const posix_spawnattr_t *attributes, char *const argv[], char *const envp[]) {
  REDIRECT(path, argv)
  return next_posix_spawnp(pid, path, actions, attributes, argv, envp);
}
