"""Generates text with an unedited Hugging Face language model: prefill, decode and a cache that stays on the device."""

import argparse
import sys
import time

import torch
import transformers

import cupola


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16", "float16"])
    parser.add_argument("--tokens", type=int, default=60, help="the most to generate")
    parser.add_argument("--compare", action="store_true", help="fail unless eager PyTorch gives the same tokens")
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, options.dtype))
    model = model.eval().to(options.device)
    if tokenizer.chat_template:
        messages = [{"role": "user", "content": options.prompt}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    else:
        prompt = tokenizer.encode(options.prompt)

    fast = cupola.generation.compile(model, max_length=max(len(prompt) + options.tokens, 4))

    streamer, tokens = transformers.TextStreamer(tokenizer, skip_special_tokens=True), []
    start = time.perf_counter()
    for token in cupola.generation.greedy(fast, prompt, options.tokens, stop={tokenizer.eos_token_id}):
        tokens.append(token)
        streamer.put(torch.tensor([token]))
    streamer.end()
    print(f"[{len(tokens)} tokens in {time.perf_counter() - start:.2f} s]")

    if options.compare:
        given = torch.tensor([prompt], device=options.device)
        eager = model.generate(given, max_new_tokens=len(tokens), do_sample=False, repetition_penalty=1.0)
        if eager[0, len(prompt) :].tolist() != tokens:
            print("Eager PyTorch differs:", tokenizer.decode(eager[0, len(prompt) :]), file=sys.stderr)
            return 1
        print("[eager PyTorch gives the same tokens]")
    return 0


if __name__ == "__main__":
    sys.exit(main())
