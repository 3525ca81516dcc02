"""Run in a project's folder: call one hook of its build backend, with no isolation.

With a fourth argument, what the backend and the project's scripts read and start is added to that
file, in the form of CMake's JSON trace.
"""

import importlib
import json
import operator
import os
import runpy
import sys

name, hook, out, *trace = sys.argv[1:]
for path in trace:
    folder = os.path.join(os.path.dirname(__file__), "tracing")
    tracing = runpy.run_path(os.path.join(folder, "sitecustomize.py"))
    tracing["record"](path, os.path.abspath("setup.py"))
    os.environ.update({"PYTHONPATH": folder, tracing["VARIABLE"]: json.dumps([os.getcwd(), path])})
module, _, attribute = name.partition(":")
backend = importlib.import_module(module)
if hook == "build_editable":
    # That hook resets the commands, then looks their settings up by their classes' names, which
    # plug-ins change. Without its settings, build_ext would compile in a temporary folder.
    importlib.import_module("setuptools.command.build_ext").build_ext.command_name = "build_ext"
getattr(operator.attrgetter(attribute)(backend) if attribute else backend, hook)(out)
