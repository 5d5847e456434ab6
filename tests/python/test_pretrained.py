"""A real model through generate_batch. Its first run downloads 270 MB."""

import torch
import transformers

from architectures import NAME
from test_continuous_batching import batched, check

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = ["What is the capital of France?", "Count from one to five.", "Name a colour."]


def test_a_pretrained_model_gives_eager_attentions_tokens() -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, attn_implementation=NAME
    )
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    results = batched(model, prompts)
    model.set_attn_implementation("eager")
    check(results, model, prompts)
    assert "Paris" in tokenizer.decode(results[0].generated_tokens)
