from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View

cdef Framework own_arrays
cdef Framework protocols

cdef Framework by_name(object name)
cdef Framework for_result(Framework chosen, View source)
cdef Framework _recognise(object value)
cdef View read(object value, bint alone)
