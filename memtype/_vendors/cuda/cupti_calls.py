"""The driver functions that map or unmap memory, grouped by the callback's action for each."""

import re

from memtype._errors import UnavailableError

# The callback reads the arguments of these functions. So a version is listed only after its
# argument layout has been compared with CUPTI's generated_cuda_meta.h.
_BY_EXACT_NAME = {
    "ALLOCATE": "cuMemAlloc_v2 cuMemAllocPitch_v2 cuMemAllocManaged",
    "ALLOCATE_HOST": "cuMemAllocHost cuMemAllocHost_v2 cuMemHostAlloc",
    "ALLOCATE_ASYNC": "cuMemAllocAsync cuMemAllocFromPoolAsync",
    "EXPOSE": """cuModuleGetGlobal_v2 cuLibraryGetGlobal cuLibraryGetManaged
        cuGraphicsResourceGetMappedPointer_v2 cuGLMapBufferObject_v2 cuGLMapBufferObjectAsync_v2""",
    "OPEN_IPC": "cuIpcOpenMemHandle cuIpcOpenMemHandle_v2",
    "MAP_EXTERNAL": "cuExternalMemoryGetMappedBuffer",
    "IMPORT_POINTER": "cuMemPoolImportPointer",
    "REGISTER": "cuMemHostRegister cuMemHostRegister_v2",
    "RESERVE": "cuMemAddressReserve",
    "MAP": "cuMemMap",
    "SET_ACCESS": "cuMemSetAccess",
    "ADD_ALLOC_NODE": "cuGraphAddMemAllocNode",
    "ADD_NODE": "cuGraphAddNode",
    "ADD_NODE_V2": "cuGraphAddNode_v2 cuGraphAddNode_v3",
    "FREE": "cuMemFree_v2 cuMemFreeHost",
    "FREE_ASYNC": "cuMemFreeAsync",
    "CLOSE_IPC": "cuIpcCloseMemHandle",
    "UNREGISTER": "cuMemHostUnregister",
    "UNMAP": "cuMemUnmap",
    "CREATE_HANDLE": "cuMemCreate",
    "IMPORT_HANDLE": "cuMemImportFromShareableHandle",
    "RETAIN_HANDLE": "cuMemRetainAllocationHandle",
    "RELEASE_HANDLE": "cuMemRelease",
}
# The callback reads no argument of these functions, so any version will do.
_IN_ANY_VERSION = {
    "SWEEP_LOOSE": """cuGraphLaunch cuGraphUpload cuGraphExecDestroy cuGraphDestroy
        cuDeviceGraphMemTrim cuModuleUnload cuLibraryUnload cuDestroyExternalMemory
        cuGraphicsUnmapResources cuGraphicsUnregisterResource cuGLUnmapBufferObject
        cuGLUnmapBufferObjectAsync cuGLUnregisterBufferObject""",
    "SWEEP_ALL": "cuMemPoolDestroy cuCheckpointProcessCheckpoint cuCheckpointProcessRestore",
    "MAY_END_CONTEXT": """cuCtxDestroy cuCtxDetach cuGreenCtxDestroy cuDevicePrimaryCtxRelease
        cuDevicePrimaryCtxReset""",
    "HEARTBEAT": "cuDriverGetVersion",
}
# Up to CUDA 13.0, CUPTI has a callback id for this name, but the function does not exist.
_NEVER_CALLED = "cuMemHostAlloc_v2"
_ACTIONS = {
    name: action
    for action, names in (_BY_EXACT_NAME | _IN_ANY_VERSION).items()
    for name in names.split()
}


def _without_version(function: str) -> str:
    return re.sub(r"_v\d+$", "", function)


_FAMILIES = {_without_version(name): action for name, action in _ACTIONS.items()}


def action_of(function: str) -> str | None:
    """The action for a driver function, or None if it can be ignored.

    Raises UnavailableError for a new version of a function whose arguments are read: guessing the
    arguments' layout could crash, and ignoring the function could miss a free.
    """
    name = re.sub(r"_pt(sz|ds)$", "", function)  # per-thread-stream variants share a layout
    if name in _ACTIONS:
        return _ACTIONS[name]
    if name == _NEVER_CALLED:
        return None
    family = _without_version(name)
    action = _FAMILIES.get(family)
    if action is None or action in _IN_ANY_VERSION:
        return action
    if name == family:
        return None  # CUDA 3.1's version of the function, with 32-bit device pointers
    raise UnavailableError(
        f"this libcupti reports {function}, whose arguments memtype does not know. "
        "Update memtype, or take cupti out of the sources."
    )
