def load_nvidia_dynamic_lib(libname):
    assert libname in ("cudart", "nvrtc")
