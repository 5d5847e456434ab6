#include <cmath>

#include "tests/language/helpers.hpp"

using namespace flashjit::dsl;
using flashjit::Expr;
using flashjit::Variant;
using flashjit::test::check_same;

TEST_CASE("a variant is a value with defaults") {
  const auto document = input<int>("document");
  const Variant plain;
  const auto variant = plain.dtype(flashjit::fp16)
                           .head_dim(64)
                           .mask(causal() && document(q) == document(kv))
                           .score(30 * tanh(score / 30));
  CHECK(variant.value_head_dim() == 64);
  CHECK(variant.scale() == 0.125);
  CHECK(variant.inputs().at(0).name() == "document");
  CHECK(variant.mask(true).inputs().empty());
  CHECK(plain.dtype() == flashjit::bf16);
  CHECK(plain.head_dim() == 128);
  CHECK(plain.scale(0).scale() == 0);
  check_same(plain.mask(), true);
  check_same(plain.score(), score);
  check_same(plain.score(0).score(), 0.0);
}

TEST_CASE("the types of K, V and the output follow Q's until they are set") {
  using flashjit::bf16, flashjit::e4m3, flashjit::e5m2, flashjit::fp16;
  const auto types = [](const Variant& set) {
    const Variant variant = Variant::from_json(set.to_json());
    return std::vector{variant.key_dtype(), variant.value_dtype(), variant.output_dtype()};
  };
  CHECK(types(Variant().dtype(fp16)) == std::vector{fp16, fp16, fp16});
  CHECK(types(Variant().dtype(e4m3)) == std::vector{e4m3, e4m3, bf16});
  CHECK(types(Variant().value_dtype(fp16).dtype(e5m2)) == std::vector{e5m2, fp16, fp16});
  CHECK(types(Variant().key_dtype(e4m3).dtype(fp16)) == std::vector{e4m3, e4m3, fp16});
  const Variant latent = Variant().head_dim(576).value_head_dim(512).values_in_keys(true);
  CHECK(Variant::from_json(latent.to_json()).values_in_keys());
  CHECK_REFUSED(Variant().head_dim(584), "head_dim is 584");
  CHECK_REFUSED(Variant().key_dtype(flashjit::DType::int8), "key_dtype is int8");
  CHECK_REFUSED(Variant::from_json(R"({"dtype": "float8_e4m3FNUZ"})"), "AMD's fnuz types");
  CHECK_REFUSED(flashjit::Input("bias", e4m3, 1), "expressions cannot read fp8");
}

TEST_CASE("each option refuses what it cannot honour") {
  const Variant plain;
  CHECK_REFUSED(plain.dtype(flashjit::DType::int8), "fp16, bf16 or fp32");
  CHECK_REFUSED(plain.head_dim(100), "head_dim is 100; expected a multiple of 8");
  CHECK_REFUSED(plain.head_dim(0), "head_dim is 0");
  CHECK_REFUSED(plain.value_head_dim(264), "value_head_dim is 264");
  CHECK_REFUSED(plain.scale(1e300), "fits fp32");
  CHECK_REFUSED(plain.scale(NAN), "finite");
  CHECK_REFUSED(plain.dropout(1), "less than 1");
  CHECK_REFUSED(plain.dropout(NAN), "dropout");
  CHECK_REFUSED(plain.mask(input<int>("x")(q) > 0).score(input<float>("x")(q)),
                "'x' is both an input of int32 and rank 1 and an input of fp32");
  CHECK_REFUSED(plain.score(scalar<float>("x", 1) + scalar<float>("x", 2)),
                "one name has one type");

  Expr inputs = 0;
  Expr scalars = 0;
  for (int i = 0; i < 16; ++i) inputs = inputs + input<int>("i" + std::to_string(i))(q);
  for (int i = 0; i < 32; ++i) scalars = scalars + scalar<int>("s" + std::to_string(i));
  CHECK(plain.score(inputs + scalars).scalars().size() == 32);
  CHECK_REFUSED(plain.score(inputs + input<int>("more")(q)), "17 inputs; at most 16");
  CHECK_REFUSED(plain.score(scalars + scalar<int>("more")), "33 scalars; at most 32");
}

TEST_CASE("version 1 of the JSON format reads, and round-trips") {
  const auto read = Variant::from_json(R"json({
    "version": 1, "dtype": "fp16", "head_dim": 192, "value_head_dim": 128, "layout": "thd",
    "causal": true, "mask": "let d = ids[q]; d == ids[kv] && kv < n",
    "score": "max(softcap(cap), low)", "scale": 0.1, "softmax": "exp", "sinks": true,
    "dropout": 0.25, "inputs": {"ids": {"dtype": "int64", "rank": 1}},
    "scalars": {"cap": {"type": "float", "default": 30}, "n": {"type": "int"},
                "low": {"type": "float", "default": "-inf"}}})json");
  const auto ids = input<std::int64_t>("ids");
  for (const Variant& variant : {read, Variant::from_json(read.to_json())}) {
    CHECK(variant.dtype() == flashjit::fp16);
    CHECK(variant.head_dim() == 192);
    CHECK(variant.value_head_dim() == 128);
    CHECK(variant.layout() == flashjit::Layout::thd);
    CHECK(variant.scale() == 0.1);
    CHECK(variant.softmax() == flashjit::Softmax::exp);
    CHECK(variant.sinks());
    CHECK(variant.dropout() == 0.25);
    CHECK(variant.to_json() == read.to_json());
    check_same(variant.mask(), causal() && (ids(q) == ids(kv) && kv < scalar<int>("n")));
    check_same(variant.score(), max(softcap(scalar<float>("cap", 30)), scalar<float>("low", -inf)));
    CHECK(variant.declare(input<int>("ids")).inputs().at(0).dtype() == flashjit::DType::int32);
  }
  CHECK(Variant::from_json(Variant{}.to_json()).head_dim(64).scale() == 0.125);
}

TEST_CASE("JSON reads as people save it") {
  const std::string expected =
      Variant{}.dtype(flashjit::fp16).head_dim(64).mask(causal()).to_json();
  const std::string body =
      "// local layers\r\n{\r\n\"DType\": \" Float16 \", /* small */ \"head-dim\": 64.0,\r\n"
      "\"scale\": null, \"causal\": true}\r\n";
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char c : body) {
    little += {c, '\0'};
    big += {'\0', c};
  }
  for (const std::string& text : {body, "\xEF\xBB\xBF" + body, little, big}) {
    CHECK(Variant::from_json(text).to_json() == expected);
  }
}

TEST_CASE("UTF-16 keeps its characters beyond ASCII") {
  const auto refusal = [](const std::string& text) {
    try {
      (void)Variant::from_json(text);
    } catch (const flashjit::InvalidArgument& error) {
      return std::string(error.what());
    }
    return std::string();
  };
  std::string text = "\xFF\xFE";
  for (const char16_t c : std::u16string_view(u"{\"t\u00EAte\U0001F600\": 1}")) {
    text += {static_cast<char>(c & 0xFF), static_cast<char>(c >> 8)};
  }
  CHECK(refusal(text).find("key") != std::string::npos);
  CHECK(refusal(text) == refusal("{\"t\u00EAte\U0001F600\": 1}"));
  CHECK(refusal(text.substr(0, 5)).ends_with("half a character at byte 4"));
  CHECK(refusal(text.substr(0, 16)).ends_with("half a character at byte 14"));
}

TEST_CASE("bad JSON is refused with its cause") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "not valid JSON: it is empty"},
      {"{\"causal\": true,\r\n}", "no comma after the last item"},
      {"{\n\"causal\": tru}", "line 2"},
      {std::string("{}\0{", 4), "zero byte"},
      {"[]", "the variant is a list; expected an object"},
      {std::string(100'000, '['), "nested more than 8 deep"},
      {R"({"version": 2, "paged": true})", "format version 2"},
      {R"({"version": 0})", "expected 1"},
      {R"({"casual": true})", "unknown key 'casual' in the variant; did you mean 'causal'?"},
      {R"({"sliding_window": 4})", "expected one of version, dtype"},
      {R"({"mask": "true", "mask": "false"})", "'mask' is given twice"},
      {R"({"head_dim": 64, "head-dim": 64})", "'head_dim' is given twice"},
      {R"({"head_dim": 64.5})", "'head_dim' of the variant is 64.5; expected an integer"},
      {R"({"head_dim": 4294967360})", "expected an integer"},
      {R"({"causal": "false"})", "is the string 'false'; expected true or false"},
      {R"({"softmax": "fast"})", "expected exp2 or exp"},
      {R"({"causal": true, "mask": "q <"})", "mask, column 4"},
      {R"({"inputs": {"a": {"rank": 1}}})", "the input 'a' lacks the key 'dtype'"},
      {R"({"inputs": {"a": {"dtype": "int33"}}})", "'dtype' of the input 'a': unknown dtype"},
      {R"({"scalars": {"a": {"type": "int", "defualt": 1}}})", "did you mean 'default'?"},
  };
  for (const auto& entry : cases) {
    CHECK_REFUSED(Variant::from_json(entry.first), entry.second.c_str());
  }
}

TEST_CASE("a block size is a pair in JSON, or one number for both") {
  using flashjit::BlockSize;
  const Variant listed =
      Variant::from_json(Variant().block_size(128, 64).full_blocks(true).to_json());
  CHECK(listed.block_size() == BlockSize{128, 64});
  CHECK(listed.full_blocks());
  CHECK(Variant::from_json(R"({"block_size": 192})").block_size() == BlockSize{192, 192});
  CHECK(Variant().to_json().find("block") == std::string::npos);
  CHECK_REFUSED(Variant::from_json(R"({"block_size": [64, 64, 64]})"), "[queries, keys]");
  CHECK_REFUSED(Variant::from_json(R"({"block_size": []})"), "[queries, keys]");
  CHECK_REFUSED(Variant::from_json(R"({"block_size": [64, 0]})"), "block_size is (64, 0)");
  CHECK_REFUSED(Variant::from_json(R"({"block_size": 8192})"), "up to 4096");
  CHECK(Variant::from_json(R"({"block_size": [1, 16]})").block_size() == BlockSize{1, 16});
  CHECK_REFUSED(Variant().block_size(1, 24), "or 1 and a power of two");
  CHECK_REFUSED(Variant::from_json(R"({"block_size": "64"})"), "block_size");
}
