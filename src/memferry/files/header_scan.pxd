from memferry.arrays.view cimport View

cdef extern from "Python.h":
    str PyUnicode_DecodeUTF8(const char* text, Py_ssize_t length, const char* errors)

cdef dict scan_entries(
    bytes text, size_t position, size_t data_start, size_t data_bytes, object describe_type, object handle
)
cdef const char* _after(const char* at, const char* expected) noexcept nogil
cdef const char* _after_text(const char* at) noexcept nogil
cdef const char* _after_sizes(const char* at, list sizes) except? NULL
cdef const char* _after_number(const char* at, size_t* number) noexcept nogil
