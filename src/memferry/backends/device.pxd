cimport cython
from libc.stdint cimport uintptr_t

from memferry.backends.base cimport Backend, StreamRef

cdef class Stream


@cython.final
cdef class Device:
    cdef readonly str name
    cdef readonly str kind
    cdef readonly int index
    cdef readonly str model
    cdef object _start
    cdef Backend _backend
    cdef Stream _default_stream
    cdef dict _companions

    cdef Backend started(self)
    cdef Stream behind_everything(self)
    cdef Stream _spare_stream(self)
    cdef Stream default(self)
    cpdef Stream borrow(self, uintptr_t handle, object keeper, bint durable)
    cdef Stream stream_of(self, StreamRef* ref)
    cpdef Stream companion(self, object purpose)
    cdef Stream as_stream(self, object stream)


@cython.final
cdef class Stream:
    cdef readonly Device device
    cdef Backend backend
    cdef StreamRef ref
    cdef object _keeper
    cdef bint _owned
    cdef object __weakref__

    cdef int _attach(self, Device device, uintptr_t handle, object keeper, bint durable) except -1
    cdef int follow(self, Stream earlier) except -1
    cdef Stream lasting(self)
    cdef int refuse_capture(self) except -1
    cpdef bint done(self) except -1
    cpdef Event record(self)


@cython.final
cdef class Event:
    cdef readonly Device device
    cdef Backend backend
    cdef uintptr_t handle

    cpdef bint done(self) except -1


cdef bint _is_done(Backend backend, int status) except -1
cdef bint _outlives_calls(object stream, uintptr_t handle) except -1
cdef int await_event(Backend backend, uintptr_t event) noexcept nogil
