"""Builds the compiled gather. Where that fails, the install goes on with the Python one."""

import sysconfig
from glob import glob

from setuptools import Extension, setup

gather = Extension(
    "trajstore._format._native",
    sources=sorted(glob("trajstore/_format/native/*.c")),
    depends=glob("trajstore/_format/native/*.h"),
    extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra", "-pthread", "-fvisibility=hidden"],
    extra_link_args=["-pthread"],
    py_limited_api=True,
    optional=True,
)
if sysconfig.get_config_var("Py_GIL_DISABLED"):  # The C code needs the GIL and the stable ABI.
    setup()
else:
    setup(ext_modules=[gather], options={"bdist_wheel": {"py_limited_api": "cp311"}})
