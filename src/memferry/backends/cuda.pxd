from libc.stdint cimport uint32_t, uint64_t, uintptr_t

from memferry.backends.base cimport Backend, Region

# Handles and addresses are all one machine word.
ctypedef uintptr_t Word

# CUmemcpyAttributes
cdef struct CopyAttributes:
    int source_order
    int location_hints[4]
    unsigned flags

cdef struct Driver:
    int (*cuCtxGetCurrent)(Word*) noexcept nogil
    int (*cuCtxGetDevice)(int*) noexcept nogil
    int (*cuCtxPushCurrent)(Word) noexcept nogil
    int (*cuCtxPopCurrent)(Word*) noexcept nogil
    int (*cuCtxRecordEvent)(Word, Word) noexcept nogil
    int (*cuThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*cuMemGetInfo)(size_t*, size_t*) noexcept nogil
    int (*cuMemAlloc)(Word*, size_t) noexcept nogil
    int (*cuMemAllocManaged)(Word*, size_t, unsigned) noexcept nogil
    int (*cuMemPrefetchAsync)(Word, size_t, int, Word) noexcept nogil
    int (*cuMemFree)(Word) noexcept nogil
    int (*cuMemAllocFromPoolAsync)(Word*, size_t, Word, Word) noexcept nogil
    int (*cuMemFreeAsync)(Word, Word) noexcept nogil
    int (*cuMemPoolSetAttribute)(Word, int, void*) noexcept nogil
    int (*cuMemHostRegister)(Word, size_t, unsigned) noexcept nogil
    int (*cuMemHostUnregister)(Word) noexcept nogil
    int (*cuMemHostGetDevicePointer)(Word*, void*, unsigned) noexcept nogil
    int (*cuPointerGetAttributes)(unsigned, int*, void**, Word) noexcept nogil
    int (*cuStreamCreate)(Word*, unsigned) noexcept nogil
    int (*cuStreamDestroy)(Word) noexcept nogil
    int (*cuStreamGetId)(Word, uint64_t*) noexcept nogil
    int (*cuStreamGetCtx)(Word, Word*) noexcept nogil
    int (*cuStreamQuery)(Word) noexcept nogil
    int (*cuStreamSynchronize)(Word) noexcept nogil
    int (*cuStreamIsCapturing)(Word, int*) noexcept nogil
    int (*cuStreamWaitEvent)(Word, Word, unsigned) noexcept nogil
    int (*cuStreamWriteValue32)(Word, Word, uint32_t, unsigned) noexcept nogil
    int (*cuStreamWaitValue32)(Word, Word, uint32_t, unsigned) noexcept nogil
    int (*cuMemcpyAsync)(Word, Word, size_t, Word) noexcept nogil
    int (*cuMemcpyPeerAsync)(Word, Word, Word, Word, size_t, Word) noexcept nogil
    int (*cuMemcpyBatchAsync)(Word*, Word*, size_t*, size_t, CopyAttributes*, size_t*, size_t, Word) noexcept nogil
    int (*cuMemsetD8Async)(Word, unsigned char, size_t, Word) noexcept nogil
    int (*cuLaunchKernel)(Word, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Word, void**, void**) noexcept nogil
    int (*cuEventCreate)(Word*, unsigned) noexcept nogil
    int (*cuEventDestroy)(Word) noexcept nogil
    int (*cuEventRecord)(Word, Word) noexcept nogil
    int (*cuEventQuery)(Word) noexcept nogil

# What a call changed in its thread, to be put back.
cdef struct Visit:
    int status
    bint pushed
    int capture_mode

cdef int _leave(Visit visit, int status) noexcept nogil
cdef Region _region(uintptr_t address) noexcept nogil
cdef int _bind(void* slot, object address) except -1
cdef void _disown_driver() noexcept nogil
cpdef int current_ordinal() noexcept
cpdef int ordinal_of(uintptr_t address) noexcept


cdef class CudaBackend(Backend):
    cdef Word _context
    cdef bint _shares_addresses  # the device sees pinned memory where the CPU does
    cdef bint _can_prefetch

    cdef int _map(self, uint32_t* flag, Word* mapped) noexcept nogil
    cdef int launch(self, Word function, unsigned* grid, unsigned threads, unsigned shared_bytes, void** arguments, Word stream) noexcept nogil
    cdef Visit _enter(self) noexcept nogil
    cdef int allocate(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int free(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int allocate_managed(self, size_t nbytes, uintptr_t* address) noexcept nogil
    cdef int prefetch(self, uintptr_t address, size_t nbytes, bint to_host, uintptr_t stream) noexcept nogil
    cdef int measure_free(self, size_t* nbytes) noexcept nogil
    cdef int allocate_async(self, uintptr_t pool, size_t nbytes, uintptr_t stream, uintptr_t* address) noexcept nogil
    cdef int free_async(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int set_release_threshold(self, uintptr_t pool, uint64_t nbytes) noexcept nogil
    cdef int pin(self, uintptr_t address, size_t nbytes) noexcept nogil
    cdef int unpin(self, uintptr_t address) noexcept nogil
    cdef Region locate(self, uintptr_t address) noexcept nogil
    cdef int create_stream(self, uintptr_t* stream) noexcept nogil
    cdef int destroy_stream(self, uintptr_t stream) noexcept nogil
    cdef int identify_stream(self, uintptr_t stream, uint64_t* id) noexcept nogil
    cdef int query_stream(self, uintptr_t stream) noexcept nogil
    cdef int synchronize(self, uintptr_t stream) noexcept nogil
    cdef int copy(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int put(self, uintptr_t dst, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int zero(self, uintptr_t address, size_t nbytes, uintptr_t stream) noexcept nogil
    cdef int create_event(self, uintptr_t* event) noexcept nogil
    cdef int destroy_event(self, uintptr_t event) noexcept nogil
    cdef int record(self, uintptr_t event, uintptr_t stream) noexcept nogil
    cdef int query_event(self, uintptr_t event) noexcept nogil
    cdef int wait_event(self, uintptr_t stream, uintptr_t event) noexcept nogil
    cdef int wait_device(self, uintptr_t stream, Backend device) noexcept nogil
    cdef int write_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
    cdef int wait_flag(self, uintptr_t stream, uint32_t* flag, uint32_t value) noexcept nogil
    cdef bint is_capturing(self, uintptr_t stream) noexcept nogil
    cdef int copy_many(self, uintptr_t* dsts, uintptr_t* srcs, size_t* sizes, size_t count, uintptr_t stream) noexcept nogil
    cdef int copy_from_peer(self, uintptr_t dst, Backend peer, uintptr_t src, size_t nbytes, uintptr_t stream) noexcept nogil
