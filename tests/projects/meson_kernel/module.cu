#include <Python.h>

__global__ void kernel(int* value) { *value += 1; }

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "meson_kernel"};

PyMODINIT_FUNC PyInit_meson_kernel() {
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "pointer_size", POINTER_SIZE);
  return module;
}
