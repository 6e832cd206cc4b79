from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device

cpdef Framework framework_named(object name)
cpdef bint is_quick_to_upload(list tree, Device device) except -1
