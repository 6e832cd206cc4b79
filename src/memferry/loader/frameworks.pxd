from memferry.arrays.frameworks.base cimport Framework

cpdef Framework framework_named(object name)
cpdef bint has_device_array(list tree) except -1
