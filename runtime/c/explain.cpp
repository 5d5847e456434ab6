// flashjit_explain, of flashjit/flashjit.h.
#include <nlohmann/json.hpp>

#include "flashjit/explanation.hpp"
#include "runtime/c/boundary.hpp"
#include "runtime/manifest/manifest.hpp"

namespace c = flashjit::detail::c;

flashjit_status flashjit_explain(const char* entry, const flashjit_shape* shape, const char* arch,
                                 const flashjit_forward_arguments* arguments, const char** json) {
  return c::guarded([&] {
    c::required(json, "json") = nullptr;
    const auto request = flashjit::detail::parse_request(&c::required(entry, "entry"));
    const auto given =
        arguments == nullptr ? flashjit::ForwardArguments{} : c::to_arguments(arguments);
    flashjit::ExplainedCall call{.cu_seqlens_q = given.cu_seqlens_q,
                                 .cu_seqlens_k = given.cu_seqlens_k,
                                 .inputs = given.inputs,
                                 .scalars = given.scalars,
                                 .blocks = given.blocks,
                                 .prepared_mask = given.prepared_mask.key != 0};
    if (arch != nullptr) call.arch = arch;
    const flashjit::Explanation explanation = flashjit::explain(
        request.variant, c::to_shape(c::required(shape, "shape")), request.options, call);
    using flashjit::detail::Json;
    Json report = Json::parse(explanation.to_json());
    report["text"] = explanation.str();
    thread_local std::string text;
    text = report.dump(-1, ' ', false, Json::error_handler_t::replace);
    *json = text.c_str();
  });
}
