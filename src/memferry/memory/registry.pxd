from memferry.backends.base cimport MemoryKind
from memferry.backends.device cimport Device
from memferry.memory.resource cimport Resource

cdef Resource current(Device device, MemoryKind kind)
