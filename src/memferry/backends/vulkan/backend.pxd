from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from memferry.backends.base cimport Backend, Region, StreamRef
from memferry.backends.marks cimport Mark, MarkingBackend
from memferry.backends.vulkan.allocations cimport Allocations
from memferry.backends.vulkan.driver cimport Driver, Word
from memferry.backends.vulkan.queues cimport Action, Operation, Queue
from memferry.backends.vulkan.scheduler cimport Scheduler, Timeline

cdef extern from "Python.h":
    int Py_AtExit(void (*)() noexcept nogil)

cdef void _shut_down_all() noexcept nogil


cdef class VulkanBackend(MarkingBackend):
    cdef readonly object context
    cdef readonly dict chosen_types
    cdef readonly Allocations allocations
    cdef Driver _driver
    cdef Scheduler _scheduler
    cdef Timeline* _default
    cdef uintptr_t _scratch
    cdef bint _owns_device
    cdef bint _has_mapped_rings

    cdef void _shut_down(self) noexcept nogil
    cdef Timeline* _timeline(self, uintptr_t stream) noexcept nogil
    cdef int _queue_simple(self, uintptr_t stream, Action action, Word target, uint64_t value) noexcept nogil
    cdef int _aim(self, Operation* operation, size_t index, uintptr_t dst, uintptr_t src, size_t nbytes) noexcept nogil
    cdef int _queue_aimed(self, uintptr_t stream, Operation* operation, int status) noexcept nogil
    cdef int _await_signal(self, Timeline* timeline, uint64_t ticket) noexcept nogil

    cdef int allocate(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int free(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int measure_free(self, size_t* nbytes) noexcept nogil
    cdef int allocate_async(self, uintptr_t pool, size_t nbytes, uintptr_t stream, uintptr_t* address) noexcept nogil
    cdef int free_async(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int pin(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int unpin(self, uintptr_t address) noexcept nogil
    cdef int map_staging(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef Region locate(self, uintptr_t address) noexcept nogil
    cdef int create_stream(self, uintptr_t* stream) noexcept nogil
    cdef int destroy_stream(self, uintptr_t stream) noexcept nogil
    cdef int identify_stream(self, uintptr_t stream, uint64_t* id) noexcept nogil
    cdef int gather(self, StreamRef* carrier, StreamRef* stream) noexcept nogil
    cdef void poll(self) noexcept nogil
    cdef int copy(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int copy_many(self, uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count, uintptr_t stream) noexcept nogil
    cdef int put(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int zero(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef Mark mark(self, uintptr_t stream) noexcept nogil
    cdef int query_mark(self, Mark mark) noexcept nogil
    cdef int wait_mark(self, uintptr_t stream, Mark mark) noexcept nogil
    cdef int record(self, uintptr_t event, uintptr_t stream) noexcept nogil
    cdef int wait_device(self, uintptr_t stream, Backend device) noexcept nogil
    cdef int write_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
    cdef int wait_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
