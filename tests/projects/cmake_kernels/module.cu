#include <Python.h>
#include <cuda.h>

#include "machine.h"

__device__ int twice(int value);
__global__ void kernel(int* value) { *value = twice(*value); }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cmake_kernels"};

PyMODINIT_FUNC PyInit_cmake_kernels() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "generated_on", MACHINE);
  PyModule_AddIntConstant(module, "driver_status", cuInit(0));
  return module;
}
