#include <stdio.h>
#include <sys/utsname.h>

int main(int count, char **arguments) {
  struct utsname system;
  uname(&system);
  fprintf(fopen(arguments[1], "w"), "#define MACHINE \"%s\"\n", system.machine);
  return 0;
}
