from memferry.backends.device cimport Device

cpdef Device device(object name=*)
cdef Device _default_device()
