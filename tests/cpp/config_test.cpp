#include "models/config.h"

#include "support.h"

namespace tenon {
namespace {

TEST(Overrides, ReplaceASettingHoweverEitherSideSpellsIt) {
  const TemporaryFolder model;
  const auto save = [&](std::string_view settings) {
    model.write("config.json", text(R"({{"model_type": "llama", "hidden_size": 8, "intermediate_size": 8,
        "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 8, {}}})",
                                    settings));
  };
  const std::string scaling = R"("rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4)";
  for (const std::string& saved :
       {text(R"("torch_dtype": "float16", "rope_theta": 500, "rope_scaling": {{{}}})", scaling),
        text(R"("dtype": "float16", "rope_parameters": {{"rope_theta": 500, {}}})", scaling)}) {
    save(saved);
    const auto with = [&](const std::string& overrides) { return read_config(model.folder, overrides); };
    EXPECT_EQ(with("{}").rope_theta, 500);
    EXPECT_EQ(with(R"({"num_hidden_layers": 1})").num_layers, 1);
    EXPECT_EQ(with(R"({"torch_dtype": "bfloat16"})").dtype, DType::kBFloat16);
    EXPECT_EQ(with(R"({"dtype": "bfloat16"})").dtype, DType::kBFloat16);
    EXPECT_EQ(with(R"({"rope_theta": 7})").rope_theta, 7);
    EXPECT_TRUE(with(R"({"rope_theta": 7})").rope_scaling);
    for (const char* unscaled : {R"({"rope_scaling": null})", R"({"rope_parameters": {"rope_type": "default"}})"}) {
      EXPECT_FALSE(with(unscaled).rope_scaling);
      EXPECT_EQ(with(unscaled).rope_theta, 500);
    }
  }
}

TEST(Overrides, AreNamedInARefusal) {
  const TinyModel tiny;
  const auto refusal = [&](const std::string& json) { return refusal_from([&] { read_config(tiny.folder, json); }); };
  EXPECT_TRUE(mentions(refusal("[]"), {"hf_overrides", "object"}));
  EXPECT_TRUE(mentions(refusal("{"), {"hf_overrides", "not valid"}));
  EXPECT_TRUE(mentions(refusal(R"({"hidden_act": "gelu"})"), {"hf_overrides", "hidden_act", "gelu"}));
}

}  // namespace
}  // namespace tenon
