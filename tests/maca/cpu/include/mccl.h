#pragma once

#include <mcr/mc_runtime.h>

enum mcclResult_t { mcclSuccess, mcclInvalidArgument };
enum mcclDataType_t { mcclUint8, mcclFloat16, mcclBfloat16, mcclFloat32 };
enum mcclRedOp_t { mcclSum };

using mcclComm_t = struct EmulatedCommunicator*;

struct mcclUniqueId {
  char bytes[128];
};

extern "C" {
const char* mcclGetErrorString(mcclResult_t result);
mcclResult_t mcclGetUniqueId(mcclUniqueId* id);
mcclResult_t mcclCommInitRank(mcclComm_t* communicator, int count, mcclUniqueId id, int rank);
mcclResult_t mcclAllReduce(const void* source, void* target, size_t count, mcclDataType_t type, mcclRedOp_t op,
                           mcclComm_t communicator, mcStream_t stream);
mcclResult_t mcclAllGather(const void* source, void* target, size_t count, mcclDataType_t type, mcclComm_t communicator,
                           mcStream_t stream);
}
