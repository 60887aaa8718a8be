// cuDNN: descriptors that remember their shapes, so that a plan can say what workspace it needs.
#include <cudnn.h>

#include <cstring>
#include <map>
#include <optional>

#include "card.h"
#include "workspace.h"

namespace {
using workspace::Pass;
using workspace::Tensor;

constexpr cudnnStatus_t kDone = CUDNN_STATUS_SUCCESS;

int64_t item_size(cudnnDataType_t type) {
  return type == CUDNN_DATA_DOUBLE || type == CUDNN_DATA_INT64 ? 8 : type == CUDNN_DATA_HALF || type == CUDNN_DATA_BFLOAT16 ? 2 : 4;
}

size_t width(cudnnBackendAttributeType_t type) {
  switch (type) {
    case CUDNN_TYPE_INT64: case CUDNN_TYPE_DOUBLE: case CUDNN_TYPE_VOID_PTR: case CUDNN_TYPE_HANDLE:
    case CUDNN_TYPE_BACKEND_DESCRIPTOR: return 8;
    case CUDNN_TYPE_BOOLEAN: case CUDNN_TYPE_CHAR: return 1;
    default: return 4;
  }
}

struct Engine {
  int64_t workspace = 0;
  bool has_tensor_cores = false;  // torch passes over these for fp32, unless TF32 is allowed
};

// What a descriptor learns from those that it is given, which may be destroyed before it.
struct Contents {
  std::map<int64_t, Tensor> tensors;  // by their ids; none is virtual
  std::optional<workspace::Convolution> convolution;
  std::optional<Engine> engine;

  void add(const Contents& other) {
    tensors.insert(other.tensors.begin(), other.tensors.end());
    if (other.convolution) convolution = other.convolution;
    if (other.engine) engine = other.engine;
  }

  // Best first. The last needs no workspace, for when memory is short.
  std::vector<Engine> engines() const {
    if (!convolution) {
      std::vector<Tensor> all;
      for (auto& [_, tensor] : tensors) all.push_back(tensor);
      return {{workspace::of_attention(all)}};
    }
    Engine fast{workspace::with_tensor_cores(*convolution), true}, plain{workspace::in_fp32(*convolution)};
    if (convolution->x.item == 2) return {fast, {}};
    if (card::properties().major >= 8) return {fast, plain, {}};
    return {plain, {}};
  }
};

struct Descriptor {
  cudnnBackendDescriptorType_t type;
  std::map<int, std::vector<char>> attributes;
  std::map<int, Tensor> operands;
  Contents contents;

  template <class T>
  std::vector<T> get(int name) {
    auto* start = reinterpret_cast<T*>(attributes[name].data());
    return {start, start + attributes[name].size() / sizeof(T)};
  }

  Tensor tensor() {
    return {get<int64_t>(CUDNN_ATTR_TENSOR_DIMENSIONS), get<int64_t>(CUDNN_ATTR_TENSOR_STRIDES),
            item_size(get<cudnnDataType_t>(CUDNN_ATTR_TENSOR_DATA_TYPE).at(0))};
  }

  void finalize() {
    auto convolve = [&](Pass pass, int x, int w, int y) { contents.convolution = {pass, operands[x], operands[w], operands[y]}; };
    if (type == CUDNN_BACKEND_TENSOR_DESCRIPTOR && get<char>(CUDNN_ATTR_TENSOR_IS_VIRTUAL) != std::vector<char>{1})
      contents.tensors[get<int64_t>(CUDNN_ATTR_TENSOR_UNIQUE_ID).at(0)] = tensor();
    else if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)
      convolve(Pass::kForward, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y);
    else if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR)
      convolve(Pass::kData, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY);
    else if (type == CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR)
      convolve(Pass::kFilter, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X,
               CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY);
  }
};

Descriptor& backend(cudnnBackendDescriptor_t descriptor) { return *reinterpret_cast<Descriptor*>(descriptor); }

template <class T>
int64_t give(void* place, int64_t room, T value) {
  if (place && room) *static_cast<T*>(place) = value;
  return 1;
}

// The caller makes the descriptors, and we fill them in.
int64_t give_descriptors(Descriptor& from, int name, int64_t room, cudnnBackendDescriptor_t* to) {
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    std::vector<Engine> engines = from.contents.engines();
    for (int64_t index = 0; to && index < std::min<int64_t>(room, engines.size()); index++)
      backend(to[index]).contents.engine = engines[index];
    return room ? std::min<int64_t>(room, engines.size()) : engines.size();
  }
  if (name != CUDNN_ATTR_ENGINECFG_ENGINE && name != CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG) return 0;
  if (to && room) backend(to[0]).contents = from.contents;
  return 1;
}

struct LegacyTensor : Tensor {
  cudnnDataType_t type;
};

template <class T>
LegacyTensor& legacy(T descriptor) {
  return *reinterpret_cast<LegacyTensor*>(descriptor);
}

struct Rnn {
  cudnnDataType_t type;
  int64_t gates, directions, inputs, hidden, projected, layers;
  bool has_bias;

  int64_t inputs_of(int64_t pseudo_layer) const { return pseudo_layer < directions ? inputs : directions * projected; }
  int64_t matrices_before(int64_t pseudo_layer) const {
    int64_t count = 0;
    for (int64_t each = 0; each < pseudo_layer; each++)
      count += gates * hidden * (inputs_of(each) + projected) + (projected == hidden ? 0 : projected * hidden);
    return count;
  }
};
}  // namespace

extern "C" {

cudnnStatus_t cudnnGetStream(cudnnHandle_t, cudaStream_t* stream) { return *stream = nullptr, kDone; }
void cudnnGetLastErrorString(char* text, size_t) { *text = 0; }

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t* made) {
  return *made = reinterpret_cast<cudnnBackendDescriptor_t>(new Descriptor{type}), kDone;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) { return delete &backend(descriptor), kDone; }
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) { return backend(descriptor).finalize(), kDone; }

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void* values) {
  Descriptor& self = backend(descriptor);
  auto* bytes = static_cast<const char*>(values);
  self.attributes[name] = {bytes, bytes + count * width(type)};
  if (type != CUDNN_TYPE_BACKEND_DESCRIPTOR) return kDone;
  for (Descriptor* given : self.get<Descriptor*>(name)) {
    if (!given) continue;
    self.contents.add(given->contents);
    if (given->type == CUDNN_BACKEND_TENSOR_DESCRIPTOR) self.operands[name] = given->tensor();
  }
  return kDone;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t* count, void* values) {
  Descriptor& self = backend(descriptor);
  Engine engine = self.contents.engine.value_or(Engine{});
  int64_t given = 0;
  if (type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
    given = give_descriptors(self, name, room, static_cast<cudnnBackendDescriptor_t*>(values));
  } else if (auto set = self.attributes.find(name); set != self.attributes.end()) {
    given = set->second.size() / width(type);
    if (values) memcpy(values, set->second.data(), std::min(room, given) * width(type));
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    given = give(values, room, engine.workspace);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    given = engine.has_tensor_cores ? give(values, room, CUDNN_NUMERICAL_NOTE_TENSOR_CORE) : 0;
  } else if (type == CUDNN_TYPE_INT64) {
    given = give<int64_t>(values, room, name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT);
  } else if (type == CUDNN_TYPE_INT32) {
    given = give<int32_t>(values, room, 0);
  }
  if (count) *count = given;
  return kDone;
}

cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* made) {
  return *made = reinterpret_cast<cudnnTensorDescriptor_t>(new LegacyTensor), kDone;
}
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t tensor) { return delete &legacy(tensor), kDone; }
cudnnStatus_t cudnnSetTensorNdDescriptor(cudnnTensorDescriptor_t tensor, cudnnDataType_t type, int rank,
                                         const int shape[], const int stride[]) {
  return legacy(tensor) = {{{shape, shape + rank}, {stride, stride + rank}, item_size(type)}, type}, kDone;
}
cudnnStatus_t cudnnGetTensorNdDescriptor(const cudnnTensorDescriptor_t tensor, int, cudnnDataType_t* type, int* rank,
                                         int shape[], int stride[]) {
  std::ranges::copy(legacy(tensor).shape, shape);
  std::ranges::copy(legacy(tensor).stride, stride);
  return *type = legacy(tensor).type, *rank = legacy(tensor).shape.size(), kDone;
}

cudnnStatus_t cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const cudnnTensorDescriptor_t x,
    const cudnnTensorDescriptor_t, const cudnnTensorDescriptor_t, const cudnnTensorDescriptor_t,
    const cudnnActivationDescriptor_t, size_t* size) {
  return *size = workspace::of_batch_norm(legacy(x), false), kDone;
}
cudnnStatus_t cudnnGetBatchNormalizationBackwardExWorkspaceSize(
    cudnnHandle_t, cudnnBatchNormMode_t, cudnnBatchNormOps_t, const cudnnTensorDescriptor_t x,
    const cudnnTensorDescriptor_t, const cudnnTensorDescriptor_t, const cudnnTensorDescriptor_t,
    const cudnnTensorDescriptor_t, const cudnnTensorDescriptor_t, const cudnnActivationDescriptor_t, size_t* size) {
  return *size = workspace::of_batch_norm(legacy(x), true), kDone;
}

cudnnStatus_t cudnnCreateRNNDescriptor(cudnnRNNDescriptor_t* made) {
  return *made = reinterpret_cast<cudnnRNNDescriptor_t>(new Rnn), kDone;
}
cudnnStatus_t cudnnDestroyRNNDescriptor(cudnnRNNDescriptor_t rnn) { return delete reinterpret_cast<Rnn*>(rnn), kDone; }
cudnnStatus_t cudnnSetRNNDescriptor_v8(cudnnRNNDescriptor_t rnn, cudnnRNNAlgo_t, cudnnRNNMode_t mode,
                                       cudnnRNNBiasMode_t bias, cudnnDirectionMode_t direction, cudnnRNNInputMode_t,
                                       cudnnDataType_t type, cudnnDataType_t, cudnnMathType_t, int32_t inputs,
                                       int32_t hidden, int32_t projected, int32_t layers, cudnnDropoutDescriptor_t,
                                       uint32_t) {
  int64_t gates = mode == CUDNN_LSTM ? 4 : mode == CUDNN_GRU ? 3 : 1, directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
  *reinterpret_cast<Rnn*>(rnn) = {type, gates, directions, inputs, hidden, projected, layers, bias != CUDNN_RNN_NO_BIAS};
  return kDone;
}

// An RNN's data descriptor is only its number of tokens.
cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t* made) {
  return *made = reinterpret_cast<cudnnRNNDataDescriptor_t>(new int64_t), kDone;
}
cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t data) { return delete reinterpret_cast<int64_t*>(data), kDone; }
cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t, cudnnRNNDataLayout_t, int length,
                                        int batch, int, const int[], void*) {
  return *reinterpret_cast<int64_t*>(data) = int64_t(length) * batch, kDone;
}

// No trace has an RNN. Backward needs each step's gates, cell and output; the workspace has the gates once more.
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, cudnnForwardMode_t mode,
                                        cudnnRNNDataDescriptor_t data, size_t* work, size_t* reserve) {
  Rnn& rnn = *reinterpret_cast<Rnn*>(descriptor);
  int64_t states = *reinterpret_cast<int64_t*>(data) * rnn.directions * rnn.layers * rnn.hidden * item_size(rnn.type);
  if (work) *work = states * rnn.gates;
  if (reserve) *reserve = mode == CUDNN_FWD_MODE_TRAINING ? states * (rnn.gates + 2) : 0;
  return kDone;
}

// All matrices lie first, layer by layer, and then all biases.
cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, size_t* size) {
  Rnn& rnn = *reinterpret_cast<Rnn*>(descriptor);
  int64_t layers = rnn.layers * rnn.directions;
  *size = (rnn.matrices_before(layers) + rnn.has_bias * layers * 2 * rnn.gates * rnn.hidden) * item_size(rnn.type);
  return kDone;
}
cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t, cudnnRNNDescriptor_t descriptor, int32_t layer, size_t,
                                      const void* space, int32_t index, cudnnTensorDescriptor_t matrix,
                                      void** matrix_address, cudnnTensorDescriptor_t bias, void** bias_address) {
  Rnn& rnn = *reinterpret_cast<Rnn*>(descriptor);
  auto place = [&](cudnnTensorDescriptor_t tensor, void** address, int64_t at, int64_t rows, int64_t columns) {
    if (tensor) legacy(tensor) = {{{1, rows, columns}, {rows * columns, columns, 1}, item_size(rnn.type)}, rnn.type};
    if (address) *address = const_cast<char*>(static_cast<const char*>(space)) + at * item_size(rnn.type);
  };
  int64_t before = std::min<int64_t>(index, rnn.gates) * rnn.inputs_of(layer) + std::max<int64_t>(index - rnn.gates, 0) * rnn.projected;
  bool is_projection = index == 2 * rnn.gates;
  place(matrix, matrix_address, rnn.matrices_before(layer) + before * rnn.hidden, is_projection ? rnn.projected : rnn.hidden,
        is_projection ? rnn.hidden : index < rnn.gates ? rnn.inputs_of(layer) : rnn.projected);
  place(bias, bias_address, rnn.matrices_before(rnn.layers * rnn.directions) + (layer * 2 * rnn.gates + index) * rnn.hidden,
        rnn.hidden, 1);
  return kDone;
}
}
