#pragma once

#include "providers/cuda/nvidia/new_token.cuh"

// The providers of a kernel of decode attention. A Decoder has `kName`, `kTakesFloat8Cache`, a static
// `refusal(args, rotates)`, a constructor from a problem and `rotates`, `workspace_bytes(problem)` and
// `run(problem, rotation, launch)`.
namespace tenon::cuda {

template <class Decoder>
class DecodeAttention : public Kernel<ops::FlashAttnWithKvcache> {
 public:
  static constexpr std::string_view kName = Decoder::kName;
  static constexpr bool kTakesFloat8Cache = Decoder::kTakesFloat8Cache;

  static Refusal supports(const Op& args) { return Decoder::refusal(args, /*rotates=*/false); }
  explicit DecodeAttention(const Op& args) : decoder_(args.problem(), /*rotates=*/false) {
    workspace_bytes = decoder_.workspace_bytes(args.problem());
  }
  void run(const Op& args, const Launch& launch) const { decoder_.run(args.problem(), {}, launch); }

 private:
  Decoder decoder_;
};

template <class Decoder>
class RopeCacheAttention : public Kernel<ops::RopeCacheAttention> {
 public:
  static constexpr std::string_view kName = Decoder::kName;
  static constexpr bool kTakesFloat8Cache = Decoder::kTakesFloat8Cache;

  static Refusal supports(const Op& args) {
    const Refusal refusal = refusal_for_rotation(args);
    return refusal ? refusal : Decoder::refusal(args.attention(), /*rotates=*/true);
  }

  explicit RopeCacheAttention(const Op& args) : decoder_(args.attention().problem(), /*rotates=*/true) {
    workspace_bytes = decoder_.workspace_bytes(args.attention().problem());
  }

  void run(const Op& args, const Launch& launch) const {
    decoder_.run(args.attention().problem(), Rotation(args), launch);
  }

 private:
  Decoder decoder_;
};

template <class Decoder>
void add_decoder(Registry& registry) {
  registry.add_native<ops::AfterAppend<DecodeAttention<Decoder>, append_to_cache>, RopeCacheAttention<Decoder>>(
      kDevice);
}

}  // namespace tenon::cuda
