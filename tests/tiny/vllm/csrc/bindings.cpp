// Otherwise Python.h brings in <cmath>, which would be most of the compile time.
#define _GLIBCXX_INCLUDE_NEXT_C_HEADERS
#include <Python.h>

long answer();
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "extension", nullptr, -1};

PyMODINIT_FUNC INIT() {
  PyObject* ops = PyObject_GetAttrString(PyImport_ImportModule("torch"), "OPS");
  PyList_Append(ops, PyUnicode_FromString("op"));
  PyObject* module = PyModule_Create(&definition);
  PyModule_AddIntConstant(module, "answer", answer());
  return module;
}
