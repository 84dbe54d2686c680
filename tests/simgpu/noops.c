/* Runtime and driver calls that only compute or order work: here they succeed and do nothing. */
#define NOOP(name) int name() { return 0; }

NOOP(cudaLaunchKernelExC)
NOOP(cudaFuncSetAttribute) NOOP(cudaKernelSetAttributeForDevice) NOOP(cudaEventQuery)
NOOP(cudaEventRecord) NOOP(cudaEventRecordWithFlags) NOOP(cudaEventSynchronize)
NOOP(cudaStreamDestroy)
NOOP(cudaStreamWaitEvent) NOOP(cudaHostRegister)
NOOP(cudaHostUnregister) NOOP(cudaGraphDestroy) NOOP(cudaGraphExecDestroy)
NOOP(cudaGraphRetainUserObject) NOOP(cudaUserObjectCreate) NOOP(cudaUserObjectRelease)
NOOP(cudaDeviceGetGraphMemAttribute)
NOOP(cudaDeviceSetGraphMemAttribute) NOOP(cudaMemPoolSetAccess)
NOOP(cuCtxSetCurrent) NOOP(cuLaunchKernel)
/* PyTorch's CUDA 12 builds look these up by name, and fail if one is missing. */
NOOP(cuMemMap) NOOP(cuMemSetAccess) NOOP(cuMemExportToShareableHandle) NOOP(cuMemImportFromShareableHandle)
NOOP(cuMemsetD32Async) NOOP(cuStreamWriteValue32)
NOOP(cuMulticastAddDevice) NOOP(cuMulticastBindMem) NOOP(cuMulticastCreate)
NOOP(cuModuleLoadData) NOOP(cuModuleGetFunction)
