// Built by the host compiler and linked with HIP code, as vLLM's bindings are.
#include <Python.h>

#include "libraries.hip"

// Returns HIP's error, or null.
const char* scale(void* values, int count, float factor);

static PyObject* call_scale(PyObject*, PyObject* arguments) {
  unsigned long long address;
  int count;
  float factor;
  if (!PyArg_ParseTuple(arguments, "Kif", &address, &count, &factor)) return nullptr;
  if (const char* error = scale(reinterpret_cast<void*>(address), count, factor)) {
    return PyErr_Format(PyExc_RuntimeError, "HIP error: %s", error);
  }
  Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"scale", call_scale, METH_VARARGS, nullptr}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "rocmbuild_canary", nullptr, -1, methods};

PyMODINIT_FUNC PyInit_rocmbuild_canary() { return PyModule_Create(&module); }
