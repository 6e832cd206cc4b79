"""Compute pipelines, kept for reuse along with their descriptor sets."""

import atexit
import math
import threading
import time
from collections import Counter, deque
from contextlib import ExitStack, suppress
from typing import Any

import vulkan as vk

from memferry.backends.device import Device, Event, Stream, backend_of
from memferry.backends.vulkan.context import Context
from memferry.backends.vulkan.instance import number_of, translated
from memferry.errors import DeviceError
from memferry.system.guards import Guarded
from memferry.vulkan.arguments import Constants
from memferry.vulkan.spirv import Binding, Extent, Interface

KEPT_PIPELINES = 256  # for each device; those that are still running come on top
SETS_PER_POOL = 32
EXIT_PATIENCE_S = 5

_NEWEST_SPIRV = {(1, 2): (1, 5), (1, 3): (1, 6)}
# By SPIR-V capability.
_FEATURES = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    12: "shaderBufferInt64Atomics",
    22: "shaderInt16",
    39: "shaderInt8",
    4433: "storageBuffer16BitAccess",
    4434: "uniformAndStorageBuffer16BitAccess",
    4435: "storagePushConstant16",
    4441: "variablePointersStorageBuffer",
    4442: "variablePointers",
    4448: "storageBuffer8BitAccess",
    4449: "uniformAndStorageBuffer8BitAccess",
    4450: "storagePushConstant8",
    5345: "vulkanMemoryModel",
    5346: "vulkanMemoryModelDeviceScope",
}
_BUFFER_ADDRESSES = 5347
# The SPIR-V extensions for compute shaders that need no extension of the device, and since which Vulkan.
_CORE_EXTENSIONS = {
    "SPV_EXT_descriptor_indexing": (1, 2),
    "SPV_KHR_16bit_storage": (1, 1),
    "SPV_KHR_8bit_storage": (1, 2),
    "SPV_KHR_device_group": (1, 1),
    "SPV_KHR_float_controls": (1, 2),
    "SPV_KHR_integer_dot_product": (1, 3),
    "SPV_KHR_non_semantic_info": (1, 3),
    "SPV_KHR_physical_storage_buffer": (1, 2),
    "SPV_KHR_storage_buffer_storage_class": (1, 1),
    "SPV_KHR_subgroup_uniform_control_flow": (1, 3),
    "SPV_KHR_variable_pointers": (1, 1),
    "SPV_KHR_vulkan_memory_model": (1, 2),
}

# Hold it from `pipeline_for` until the pipeline has been launched.
lock = threading.Lock()
_by_device: dict[Device, dict[tuple[bytes, Constants], "Pipeline"]] = {}  # the longest unused first


def pipeline_for(device: Device, code: bytes, interface: Interface, constants: Constants) -> "Pipeline":
    kept = _by_device.setdefault(device, {})
    pipeline = kept.pop((code, constants), None)
    if pipeline is None:
        _close_idle(kept, KEPT_PIPELINES - 1)
        pipeline = Pipeline(backend_of(device).context, code, interface, constants)
    kept[code, constants] = pipeline
    return pipeline


def _close_idle(kept: dict[Any, "Pipeline"], wanted: int) -> int:
    """Returns how many are left."""
    for key in list(kept):
        if len(kept) > wanted and kept[key].is_idle():
            kept.pop(key).close()
    return len(kept)


def drop_pipelines(device: Device) -> None:
    """The device is idle."""
    with Guarded(lock):
        for pipeline in _by_device.pop(device, {}).values():
            pipeline.close()


@atexit.register
def _drop_before_the_devices() -> None:
    deadline = time.monotonic() + EXIT_PATIENCE_S
    for device, kept in list(_by_device.items()):
        if backend_of(device).context.is_adopted:  # the user may have destroyed it already
            continue
        with suppress(DeviceError):
            backend_of(device).check_health("exit")  # first, as a fork copies a held lock
            with Guarded(lock):
                while _close_idle(kept, 0) and time.monotonic() < deadline:
                    time.sleep(0.001)


def _descriptor_type(binding: Binding) -> int:
    return int(
        vk.VK_DESCRIPTOR_TYPE_UNIFORM_BUFFER if binding.is_uniform else vk.VK_DESCRIPTOR_TYPE_STORAGE_BUFFER
    )


def _check_enabled(context: Context, interface: Interface) -> None:
    """For a device of our own making. What an adopted one was made with cannot be asked."""
    core = {name for name, since in _CORE_EXTENSIONS.items() if since <= context.adapter.version}
    missing = sorted(interface.extensions - core)
    if _BUFFER_ADDRESSES in interface.capabilities:
        missing.append("bufferDeviceAddress")
    if missing:
        raise DeviceError(
            f"the shader needs {', '.join(missing)}, which memferry does not enable; "
            "give mf.vulkan.adopt() a device that does"
        )


def _sizes(extents: tuple[Extent, ...], given: dict[int, bytes]) -> tuple[int, ...]:
    return tuple(
        int.from_bytes(given[each.constant_id], "little") if each.constant_id in given else each.default
        for each in extents
    )


def _check_support(context: Context, interface: Interface, constants: Constants) -> None:
    """Drivers do not check these themselves."""
    adapter, limits, given = context.adapter, context.adapter.limits, dict(constants)
    if interface.version > (newest := _NEWEST_SPIRV[adapter.version]):
        raise DeviceError(
            "the shader is SPIR-V {}.{}, and {} takes up to {}.{}".format(
                *interface.version, adapter.model, *newest
            )
        )
    if missing := {_FEATURES[each] for each in interface.capabilities & _FEATURES.keys()} - context.features:
        raise DeviceError(f"the shader needs {', '.join(sorted(missing))}, which {adapter.model} lacks")
    if not context.is_adopted:
        _check_enabled(context, interface)
    sizes = _sizes(interface.local_size, given)
    if not all(
        1 <= size <= most for size, most in zip(sizes, limits["maxComputeWorkGroupSize"], strict=True)
    ):
        raise DeviceError(f"a work group of {sizes} is not within {limits['maxComputeWorkGroupSize']}")
    uniforms = sum(binding.is_uniform for binding in interface.bindings)
    shared_bytes = sum(math.prod(_sizes(factors, given)) for factors in interface.shared)
    for what, needed, limit in (
        ("invocations in a work group", math.prod(sizes), "maxComputeWorkGroupInvocations"),
        ("bytes of shared memory", shared_bytes, "maxComputeSharedMemorySize"),
        ("bytes of push constants", interface.push_bytes, "maxPushConstantsSize"),
        ("storage buffers", len(interface.bindings) - uniforms, "maxPerStageDescriptorStorageBuffers"),
        ("uniform buffers", uniforms, "maxPerStageDescriptorUniformBuffers"),
        ("buffers", len(interface.bindings), "maxPerStageResources"),
    ):
        if needed > limits[limit]:
            raise DeviceError(
                f"the shader has {needed:,} {what}, and {adapter.model} allows {limits[limit]:,}"
            )


class Pipeline:
    def __init__(self, context: Context, code: bytes, interface: Interface, constants: Constants) -> None:
        _check_support(context, interface, constants)
        self._device, self._bindings = context.handle, interface.bindings
        self._spare_sets: list[Any] = []
        self._busy_sets: deque[tuple[Any, Event]] = deque()
        with ExitStack() as self._objects, translated("build the shader's pipeline"):
            self._build_layout(interface.push_bytes)
            self._build_pipeline(code, interface.entry_point, constants)
            self._objects = self._objects.pop_all()
        # Making structures takes longer than all the rest of a dispatch, so these are filled in anew.
        self._ranges = vk.ffi.new("VkDescriptorBufferInfo[]", len(self._bindings))
        writes = [
            vk.VkWriteDescriptorSet(
                dstBinding=binding.number,
                descriptorCount=1,
                descriptorType=_descriptor_type(binding),
                pBufferInfo=self._ranges + index,
            )
            for index, binding in enumerate(self._bindings)
        ]
        self._writes = vk.ffi.new("VkWriteDescriptorSet[]", writes)

    def _create(self, kind: str, request: Any) -> Any:
        handle = getattr(vk, f"vkCreate{kind}")(self._device, request, None)
        self._objects.callback(getattr(vk, f"vkDestroy{kind}"), self._device, handle, None)
        return handle

    def _build_layout(self, push_bytes: int) -> None:
        stage = vk.VK_SHADER_STAGE_COMPUTE_BIT
        bindings = [
            vk.VkDescriptorSetLayoutBinding(binding.number, _descriptor_type(binding), 1, stage)
            for binding in self._bindings
        ]
        self._set_layout = self._create(
            "DescriptorSetLayout", vk.VkDescriptorSetLayoutCreateInfo(pBindings=bindings)
        )
        push = [vk.VkPushConstantRange(stage, 0, push_bytes)] if push_bytes else None
        request = vk.VkPipelineLayoutCreateInfo(pSetLayouts=[self._set_layout], pPushConstantRanges=push)
        self._layout = self._create("PipelineLayout", request)

    def _build_pipeline(self, code: bytes, entry_point: str, constants: Constants) -> None:
        module = self._create("ShaderModule", vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code))
        entries = [
            vk.VkSpecializationMapEntry(constant_id, 8 * index, len(value))
            for index, (constant_id, value) in enumerate(constants)
        ]
        values = vk.ffi.new("char[]", b"".join(value.ljust(8, b"\0") for _, value in constants))
        special = vk.VkSpecializationInfo(pMapEntries=entries, dataSize=8 * len(entries), pData=values)
        stage = vk.VkPipelineShaderStageCreateInfo(
            stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
            module=module,
            pName=entry_point,
            pSpecializationInfo=special if entries else None,
        )
        request = vk.VkComputePipelineCreateInfo(stage=stage, layout=self._layout)
        self._handle = vk.vkCreateComputePipelines(self._device, vk.VK_NULL_HANDLE, 1, [request], None)[0]
        self._objects.callback(vk.vkDestroyPipeline, self._device, self._handle, None)

    def close(self) -> None:
        self._objects.close()

    def is_idle(self) -> bool:
        return all(passed.done() for _, passed in self._busy_sets)

    def _spare_set(self) -> Any:
        if not self._spare_sets and self._busy_sets:
            if self._busy_sets[0][1].done():
                return self._busy_sets.popleft()[0]
            self._busy_sets.rotate()  # its stream may stand still for long
        if not self._spare_sets:
            counts = Counter(map(_descriptor_type, self._bindings))
            sizes = [vk.VkDescriptorPoolSize(kind, count * SETS_PER_POOL) for kind, count in counts.items()]
            with translated("bind the shader's arrays"):
                pool = self._create(
                    "DescriptorPool", vk.VkDescriptorPoolCreateInfo(maxSets=SETS_PER_POOL, pPoolSizes=sizes)
                )
                request = vk.VkDescriptorSetAllocateInfo(
                    descriptorPool=pool, pSetLayouts=[self._set_layout] * SETS_PER_POOL
                )
                self._spare_sets.extend(vk.vkAllocateDescriptorSets(self._device, request))
        return self._spare_sets.pop()

    def launch(
        self, stream: Stream, ranges: list[tuple[int, int, int]], groups: tuple[int, ...], push: bytes
    ) -> None:
        """`ranges` has the VkBuffer, the offset and the size for each binding."""
        descriptors = self._spare_set()
        for index, (buffer, offset, nbytes) in enumerate(ranges):
            self._ranges[index] = vk.ffi.cast("VkBuffer", buffer), offset, nbytes
            self._writes[index].dstSet = descriptors
        vk.lib.vkUpdateDescriptorSets(self._device, len(ranges), self._writes, 0, vk.ffi.NULL)
        objects = map(number_of, (self._handle, self._layout, descriptors))
        backend_of(stream.device).launch(stream.handle, *objects, groups, push)
        self._busy_sets.append((descriptors, stream.record()))
