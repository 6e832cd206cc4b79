from memferry.backends.device cimport Device

cpdef Device device(object name=*)
cdef Device device_for(object name, object stream)
cdef Device _default_device()
