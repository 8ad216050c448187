#include <Python.h>
#include <c10/cuda/CUDAFunctions.h>

__global__ void kernel(int* value) { *value += 1; }

static PyObject* device_count(PyObject*, PyObject*) { return PyLong_FromLong(c10::cuda::device_count()); }

static PyMethodDef methods[] = {{"device_count", device_count, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cmake_torch", nullptr, 0, methods};

PyMODINIT_FUNC PyInit_cmake_torch() { return PyModule_Create(&definition); }
