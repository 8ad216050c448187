// The Python module. It calls the driver itself, and the kernels through libdemo_kernels.so.

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <cuda.h>

#include "saxpy.h"

static PyObject *driver_error(CUresult status) {
    const char *text = NULL;
    if (cuGetErrorString(status, &text) != CUDA_SUCCESS || !text) text = "the driver cannot be used";
    return PyErr_Format(PyExc_RuntimeError, "%s (CUDA error %d)", text, (int)status);
}

static PyObject *describe_gpu(PyObject *module, PyObject *unused) {
    CUdevice device;
    char name[256];
    int major, minor, driver;
    CUresult status;
    if ((status = cuInit(0)) || (status = cuDeviceGet(&device, 0)) ||
        (status = cuDeviceGetName(name, sizeof name, device)) ||
        (status = cuDeviceGetAttribute(&major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device)) ||
        (status = cuDeviceGetAttribute(&minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device)) ||
        (status = cuDriverGetVersion(&driver)))
        return driver_error(status);
    return Py_BuildValue("sii", name, major * 10 + minor, driver);
}

static PyObject *saxpy(PyObject *module, PyObject *args) {
    float a;
    const char *x, *y, *failure;
    Py_ssize_t x_size, y_size;
    if (!PyArg_ParseTuple(args, "fy#y#", &a, &x, &x_size, &y, &y_size)) return NULL;
    if (x_size != y_size || x_size % sizeof(float))
        return PyErr_Format(PyExc_ValueError, "x and y must hold the same number of floats");

    PyObject *result = PyBytes_FromStringAndSize(NULL, x_size);
    if (!result) return NULL;
    float *values = (float *)PyBytes_AsString(result);
    Py_BEGIN_ALLOW_THREADS
    failure = demo_saxpy(a, (const float *)x, (const float *)y, values, x_size / sizeof(float));
    Py_END_ALLOW_THREADS
    if (!failure) return result;
    Py_DECREF(result);
    return PyErr_Format(PyExc_RuntimeError, "%s", failure);
}

static PyMethodDef methods[] = {
    {"describe_gpu", describe_gpu, METH_NOARGS, "The first GPU's name and sm number, and the driver's version."},
    {"saxpy", saxpy, METH_VARARGS, "a * x + y, for x and y as bytes of float32."},
    {NULL},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_GIL_DISABLED
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__native(void) { return PyModuleDef_Init(&definition); }
