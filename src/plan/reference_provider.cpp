#include "plan/reference_provider.h"

#include "core/packing.h"

namespace tenon {
namespace {

/// Host copies of a call's device memory. Tensors that overlap share a copy, so aliasing is kept.
/// Those that only touch do not: they may be separate allocations, which one copy cannot span.
class HostMirror {
 public:
  HostMirror(Call& call, Stream& stream) {
    call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
      // Embedding's max_norm writes a weight.
      include(tensor, field.is_written() || (field.role == Role::kWeight && !tensor.immutable));
    });
    for (Region& region : regions_) {
      region.copy = host_device().allocate(region.end - region.begin);
      stream.download(region.copy.data(), region.begin, region.copy.bytes());
    }
    stream.synchronize();
    call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) {
      const auto region = std::ranges::find_if(regions_, [&](const Region& r) {
        return r.begin <= tensor.data() && tensor.data() + tensor.span_bytes() <= r.end;
      });
      tensor.offset_bytes = tensor.data() - region->begin;
      tensor.base = region->copy.data();
      tensor.device = &host_device();
    });
  }

  void write_back(Stream& stream) const {
    for (const Region& region : regions_) {
      if (region.written) stream.upload(region.begin, region.copy.data(), region.copy.bytes());
    }
    stream.synchronize();
  }

 private:
  struct Region {
    std::byte* begin;
    std::byte* end;
    bool written;
    Buffer copy;
  };

  void include(const Tensor& tensor, bool written) {
    Region merged{tensor.data(), tensor.data() + tensor.span_bytes(), written, {}};
    std::erase_if(regions_, [&](const Region& other) {
      if (other.end <= merged.begin || merged.end <= other.begin) return false;
      merged = {
          std::min(merged.begin, other.begin), std::max(merged.end, other.end), merged.written || other.written, {}};
      return true;
    });
    regions_.push_back(std::move(merged));
  }

  std::vector<Region> regions_;
};

void run_on_host(Call call) {
  std::vector<Buffer> unpacked;
  call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) {
    if (tensor.packing == nullptr) return;
    unpacked.push_back(host_device().allocate(tensor.bytes()));
    const Tensor rows = Tensor::contiguous(host_device(), unpacked.back().data(), tensor.dtype, tensor.shape);
    tensor.packing->unpack(tensor, 0, rows);
    tensor = rows;
  });
  call.reference();
}

class Reference final : public Prepared {
 public:
  void run(const Call& call, const Launch& launch) const override {
    if (&call.device() == &host_device()) {
      run_on_host(call);
      return;
    }
    Call on_host = call;
    const HostMirror mirror(on_host, launch.stream);
    run_on_host(on_host);
    mirror.write_back(launch.stream);
  }
  int64_t workspace_bytes() const override { return 0; }
};

}  // namespace

const Provider& reference_provider() {
  static const Provider provider{.slot = kReferenceSlot,
                                 .name = "reference",
                                 .kernel = "plain",
                                 .capturable = false,
                                 .copies_to_host = true,
                                 .supports = [](const Call&) { return Refusal(); },
                                 .prepare = [](const Call&) { return std::make_unique<Reference>(); }};
  return provider;
}

}  // namespace tenon
