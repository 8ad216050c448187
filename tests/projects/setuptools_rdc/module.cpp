#include <Python.h>
#include <cuda_runtime_api.h>

#include "machine.h"

extern "C" __attribute__((noinline)) int rarely_called(int value) { return value - 1; }
extern "C" __attribute__((noinline)) int often_called(int value) { return value + 1; }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "setuptools_rdc"};

PyMODINIT_FUNC PyInit_setuptools_rdc() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddStringConstant(module, "generated_on", MACHINE " " SHELL_MACHINE);
  PyModule_AddIntConstant(module, "cuda", CUDART_VERSION);
  return module;
}
