#include "support.h"

#include <fstream>

namespace tenon {

void DeviceTest::SetUp() {
  try {
    device = &open_device(registry, GetParam(), {});
  } catch (const InvalidInput& error) {
    // Only absence is a reason to skip. A module that is there and does not load is a failure.
    if (!mentions(error.what(), {"GPU was found"}) && !mentions(error.what(), {"this build has no"})) throw;
    GTEST_SKIP() << error.what();
  }
  stream = device->create_stream();
}

Tensor DeviceTest::upload(DType dtype, const Dims& shape, const std::vector<double>& values) {
  const Buffer host = host_device().allocate(shape.product() * size_of(dtype));
  set_all(Tensor::contiguous(host_device(), host.data(), dtype, shape), values);
  buffers_.push_back(device->allocate(host.bytes()));
  stream->upload(buffers_.back().data(), host.data(), host.bytes());
  stream->synchronize();
  return Tensor::contiguous(*device, buffers_.back().data(), dtype, shape);
}

std::vector<double> DeviceTest::download(const Tensor& contiguous) {
  const Buffer host = host_device().allocate(contiguous.bytes());
  stream->download(host.data(), contiguous.data(), host.bytes());
  stream->synchronize();
  return get_all(Tensor::contiguous(host_device(), host.data(), contiguous.dtype, contiguous.shape));
}

TemporaryFolder::TemporaryFolder() {
  std::string pattern = std::filesystem::temp_directory_path() / "tenon-XXXXXX";
  folder = mkdtemp(pattern.data());
}

void TemporaryFolder::write(const std::filesystem::path& name, std::string_view content) const {
  std::filesystem::create_directories((folder / name).parent_path());
  std::filesystem::remove(folder / name);  // Some file systems flush a file that is truncated and rewritten.
  std::ofstream(folder / name) << content;
}

TinyModel::TinyModel() {
  write("config.json", R"({"architectures": ["Qwen3ForCausalLM"], "hidden_size": 128,
      "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
      "head_dim": 64, "vocab_size": 1000, "max_position_embeddings": 512, "tie_word_embeddings": true,
      "dtype": "bfloat16"})");
}

std::string refusal_from(const std::function<void()>& action) {
  try {
    action();
  } catch (const InvalidInput& error) {
    return error.what();
  }
  return "(nothing was refused)";
}

testing::AssertionResult mentions(const std::string& message, std::initializer_list<std::string_view> parts) {
  for (const std::string_view part : parts) {
    if (message.find(part) == std::string::npos) return testing::AssertionFailure() << message << "\nlacks: " << part;
  }
  return testing::AssertionSuccess();
}

}  // namespace tenon
