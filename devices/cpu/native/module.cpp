// The Python face of the kernels. It sees only addresses, so one build serves every torch and Python version.
#define Py_LIMITED_API 0x030B0000
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "dispatch.h"

namespace {

PyObject* versions(PyObject*, PyObject*) {
  const auto& runnable = vlm::runnable_versions();
  PyObject* names = PyList_New(runnable.size());
  for (std::size_t i = 0; names && i < runnable.size(); ++i) {
    PyObject* name = PyUnicode_FromString(runnable[i]->name);
    if (!name || PyList_SetItem(names, i, name) < 0) Py_CLEAR(names);
  }
  return names;
}

PyObject* instructions(PyObject*, PyObject* args) {
  const char* name;
  if (!PyArg_ParseTuple(args, "s", &name)) return nullptr;
  for (const vlm::Version* version : vlm::runnable_versions()) {
    if (std::string_view(name) != version->name) continue;
    const vlm::Dot* bfloat16 = version->bfloat16_dot();
    return Py_BuildValue("sz", version->best_dot().name, bfloat16 ? bfloat16->name : nullptr);
  }
  return PyErr_Format(PyExc_ValueError, "this CPU cannot run the %s kernels", name);
}

PyObject* call(PyObject*, PyObject* args) {
  const char *version, *operation;
  Py_buffer arguments;
  unsigned long long fork;
  int count;
  if (!PyArg_ParseTuple(args, "ssy*Ki", &version, &operation, &arguments, &fork, &count)) return nullptr;
  const vlm::Threads threads{reinterpret_cast<decltype(vlm::Threads::fork)>(fork), count};
  bool known = false, out_of_memory = false;
  PyThreadState* state = PyEval_SaveThread();
  try {
    known = vlm::call(version, operation, arguments.buf, arguments.len, threads);
  } catch (const std::bad_alloc&) {
    out_of_memory = true;
  }
  PyEval_RestoreThread(state);
  PyBuffer_Release(&arguments);
  if (out_of_memory) return PyErr_NoMemory();
  if (!known) {
    return PyErr_Format(PyExc_RuntimeError, "the compiled CPU kernels have no matching %s %s; reinstall vlm", version,
                        operation);
  }
  Py_RETURN_NONE;
}

PyMethodDef methods[] = {
    {"versions", versions, METH_NOARGS, "The kernel versions this CPU can run, fastest first."},
    {"instructions", instructions, METH_VARARGS, "What a version multiplies 8-bit integers with, and bfloat16 if any."},
    {"call", call, METH_VARARGS, "call(version, operation, arguments, fork_address, threads)"},
    {},
};

PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", nullptr, 0, methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace

extern "C" __attribute__((visibility("default"))) PyObject* PyInit__native() { return PyModule_Create(&module); }
