// A group of one rank, whose collectives are copies.
#include <mccl.h>

#include <cstring>

const char* mcclGetErrorString(mcclResult_t /*result*/) { return "the stand-in has only one rank"; }

mcclResult_t mcclGetUniqueId(mcclUniqueId* /*id*/) { return mcclSuccess; }

mcclResult_t mcclCommInitRank(mcclComm_t* /*communicator*/, int count, mcclUniqueId /*id*/, int /*rank*/) {
  return count == 1 ? mcclSuccess : mcclInvalidArgument;
}

mcclResult_t mcclAllReduce(const void* source, void* target, size_t count, mcclDataType_t type, mcclRedOp_t /*op*/,
                           mcclComm_t communicator, mcStream_t stream) {
  return mcclAllGather(source, target, count, type, communicator, stream);
}

mcclResult_t mcclAllGather(const void* source, void* target, size_t count, mcclDataType_t type,
                           mcclComm_t /*communicator*/, mcStream_t stream) {
  const size_t half_or_more = type == mcclFloat32 ? 4 : 2;
  const size_t bytes = count * (type == mcclUint8 ? 1 : half_or_more);
  emulator::enqueue(stream, [=] { std::memmove(target, source, bytes); });
  return mcclSuccess;
}
