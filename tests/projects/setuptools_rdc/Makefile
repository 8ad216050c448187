FLAGS = -arch=sm_52 -Xcompiler -fPIC

linked.o: kernel.o device.o machine.h
	nvcc $(FLAGS) -dlink kernel.o device.o -o $@

%.o: %.cu
	nvcc $(FLAGS) -rdc=true -c $< -o $@

machine.h: generate.c
	gcc $< -o generate
	./generate $@
	echo "#define SHELL_MACHINE \"`uname -m`\"" >> $@ && ./generate /dev/null
