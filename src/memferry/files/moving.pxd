from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device
from memferry.transfer.plan cimport Plan

cdef Plan _blocking_plan(object progress)
cpdef tuple identity(View view)
