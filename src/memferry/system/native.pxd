# What Python cannot say: threads, atomics and processor hints.
from cpython.object cimport PyObject
from libc.stdint cimport uint32_t, uint64_t

cdef extern from "<pthread.h>" nogil:
    # On Linux, all-zero bytes are a valid mutex and a valid condition.
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    ctypedef unsigned long pthread_t
    int lock "pthread_mutex_lock"(pthread_mutex_t*)
    int lock_is_taken "pthread_mutex_trylock"(pthread_mutex_t*)
    int unlock "pthread_mutex_unlock"(pthread_mutex_t*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_signal(pthread_cond_t*)
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_detach(pthread_t)
    pthread_t pthread_self()
    ctypedef void (*ForkHook)() noexcept nogil
    int pthread_atfork(ForkHook before, ForkHook in_parent, ForkHook in_child)
    int pthread_setname_np(pthread_t, const char*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<unistd.h>" nogil:
    int getpagesize()

cdef extern from "Python.h" nogil:
    """
    #if PY_VERSION_HEX < 0x030D0000
    #define PyThreadState_GetUnchecked _PyThreadState_UncheckedGet
    #endif
    """
    bint Py_IsInitialized()
    void* PyEval_SaveThread()
    void PyEval_RestoreThread(void*)
    void* PyGILState_GetThisThreadState()
    void* PyThreadState_GetUnchecked()
    # The caller holds the GIL.
    void PyErr_Fetch(PyObject**, PyObject**, PyObject**)
    void PyErr_Restore(PyObject*, PyObject*, PyObject*)
    void keep_object "Py_XINCREF"(void*)
    void drop_object "Py_XDECREF"(void*)

cdef extern from * nogil:
    """
    #define mf_load(p) __atomic_load_n(p, __ATOMIC_ACQUIRE)
    #define mf_store(p, v) __atomic_store_n(p, v, __ATOMIC_RELEASE)
    #define mf_touch(p) __atomic_fetch_or((volatile char*)(p), 0, __ATOMIC_RELAXED)
    #if defined(__x86_64__)
    #include <emmintrin.h>
    #define mf_relax() _mm_pause()
    #define mf_stream16(d, s) _mm_stream_si128((__m128i*)(d), _mm_loadu_si128((const __m128i*)(s)))
    #define mf_stream_fence() _mm_sfence()
    #else
    #define mf_relax() ((void)0)
    #define mf_stream16(d, s) memcpy(d, s, 16)
    #define mf_stream_fence() __sync_synchronize()
    #endif
    """
    uint32_t load32 "mf_load"(uint32_t*)
    uint64_t load64 "mf_load"(uint64_t*)
    void store32 "mf_store"(uint32_t*, uint32_t)
    void store64 "mf_store"(uint64_t*, uint64_t)
    uint32_t add32 "__sync_add_and_fetch"(uint32_t*, int)
    uint64_t add64 "__sync_add_and_fetch"(uint64_t*, long)
    bint exchange64 "__sync_bool_compare_and_swap"(uint64_t*, uint64_t, uint64_t)
    void touch "mf_touch"(char*)  # faults a page in for writing and leaves its bytes as they are
    void relax "mf_relax"()
    void stream16 "mf_stream16"(char*, const char*)  # a store that goes past the cache
    void stream_fence "mf_stream_fence"()
    void prefetch "__builtin_prefetch"(const char*)
    int leading_zeros "__builtin_clzll"(uint64_t)
    int trailing_zeros "__builtin_ctzll"(uint64_t)


cdef inline size_t round_up(size_t value, size_t multiple) noexcept nogil:
    return (value + multiple - 1) // multiple * multiple
