from memferry.arrays.frameworks.base cimport Framework
from memferry.arrays.view cimport View
from memferry.backends.device cimport Device, Stream
from memferry.transfer.extents cimport Extents
from memferry.transfer.handle cimport Transfer
from memferry.transfer.plan cimport Plan

cpdef Transfer land(object data, object framework, Stream own, Stream producer)
cdef Framework _chosen_for(Device place, object framework)
cdef list allocate_results(list sources, Framework chosen, Device place, Stream named, bint wait, Plan plan)
cdef list _makers(Framework chosen, list sources)
cdef int _allocate(list targets, list sources, Framework chosen, Framework maker, Stream home) except -1
cdef object _native(View view)
cdef View host_result(View source, Framework framework, bint pinned)
cdef object _run(Plan plan, list targets, list sources, object skeleton, Framework chosen, Stream named, bint wait)
cdef object _copy(object dst, object src, object stream, bint blocking, bint to_host)
cdef Extents _written_among(list pairs)
cdef tuple matched(View dst, View src)
