// cuBLAS, cuFFT and NCCL, where a call has to answer. Their workspaces come from torch's allocator.
#include <cufftXt.h>

#include "card.h"

namespace {
struct Communicator {
  int size, rank;
};
struct Heuristic {  // cuBLAS's header needs others that only the toolkit has
  char bytes[96];
};
struct UniqueId {
  char bytes[128];
};

size_t nccl_item_size(int type) {
  constexpr size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};  // in the order of ncclDataType_t
  return sizes[type];
}
}  // namespace

extern "C" {

int cublasGetMathMode(void*, int* mode) { return *mode = 0, 0; }
int cublasGetPointerMode_v2(void*, int* mode) { return *mode = 0, 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, Heuristic* best, int* count) {
  return *best = {}, *count = 1, 0;
}

cufftResult cufftCreate(cufftHandle* plan) { return *plan = card::new_number(), CUFFT_SUCCESS; }

// By cuFFT's manual, the work area is commonly the size of the complex data.
cufftResult cufftXtMakePlanMany(cufftHandle, int rank, long long* sizes, long long*, long long, long long, cudaDataType,
                                long long*, long long, long long, cudaDataType, long long batch, size_t* work,
                                cudaDataType type) {
  *work = batch * (type == CUDA_C_64F ? 16 : type == CUDA_C_32F ? 8 : 4);
  for (int axis = 0; axis < rank; axis++) *work *= sizes[axis];
  return CUFFT_SUCCESS;
}

// No data passes between ranks. Each takes its peers to hold what it holds.
int ncclGetUniqueId(UniqueId* id) { return *id = {}, 0; }
int ncclCommInitRank(Communicator** made, int size, UniqueId, int rank) { return *made = new Communicator{size, rank}, 0; }
int ncclCommInitRankConfig(Communicator** made, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(made, size, id, rank);
}
int ncclCommSplit(Communicator*, int, int rank, Communicator** made, void*) { return ncclCommInitRank(made, 1, {}, rank); }
int ncclCommCount(Communicator* communicator, int* size) { return *size = communicator->size, 0; }
int ncclCommUserRank(Communicator* communicator, int* rank) { return *rank = communicator->rank, 0; }
int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0, 0; }
int ncclAllGather(const char* from, char* to, size_t count, int type, Communicator* communicator, void*) {
  size_t size = count * nccl_item_size(type);
  for (int rank = 0; rank < communicator->size; rank++) card::copy(to + rank * size, from, size);
  return 0;
}
}
