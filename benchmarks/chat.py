"""Tokens a second of examples/chat.py for several users at once, and of transformers serving them in turn.

python -m benchmarks.chat [--users 8] [--turns 2] [--tokens 32]

Both run in single precision on all cores, answer greedily, and keep each user's cache between turns. The
times include the prompts. Ours also includes the network, the partials and a saved snapshot for each turn.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import streamproc

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = f"{Path(__file__).parents[1]}/examples/chat.py:Chat"
OPENINGS = [
    "Tell me a story.",
    "How do volcanoes form?",
    "Explain how a bicycle's gears work.",
    "Write a poem about the sea in winter.",
    "I have eggs, flour and two apples. What can I bake, and how?",
    "Plan three days in Rome for a family with small children.",
    "What should I think about before I adopt a dog? I live in a small flat and work from home.",
    "Describe the water cycle.",
]
FOLLOW_UPS = ["Go on, in more detail.", "Now put it in other words.", "Give me a long example."]

#: For each user, the messages or the answers.
Texts = list[list[str]]


def in_turn(scripts: Texts, tokens: int) -> tuple[Texts, int, float]:
    """The answers, their number of tokens, and the seconds taken."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generate(**tokenizer("Hello", return_tensors="pt"), max_new_tokens=4)
    answers, count, began = [], 0, time.perf_counter()
    for script in scripts:
        messages, cache = [], DynamicCache()
        for text in script:
            messages.append({"role": "user", "content": text})
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
            output = model.generate(**inputs, cache=cache, max_new_tokens=tokens, do_sample=False)
            new = [
                each for each in output[0, inputs["input_ids"].shape[1] :] if each != tokenizer.eos_token_id
            ]
            messages.append({"role": "assistant", "content": tokenizer.decode(new)})
            count += len(new)
        answers.append([each["content"] for each in messages[1::2]])
    return answers, count, time.perf_counter() - began


def served(scripts: Texts, tokens: int) -> tuple[Texts, int, float]:
    def converse(script: list[str]) -> tuple[list[str], int]:
        with client.session("chat", options={"max_tokens": tokens}) as session:
            answers, count = [], 0
            for text in script:
                count += len(list((future := session.submit(text)).partials()))
                answers.append(future.result())
        return answers, count

    with (
        tempfile.TemporaryDirectory() as folder,
        streamproc.serve({"chat": CHAT}, port=0, device="cpu", state_dir=folder) as server,
        streamproc.connect(server.url) as client,
        ThreadPoolExecutor(len(scripts)) as users,
    ):
        client.call("chat", "Hello", options={"max_tokens": 4})
        began = time.perf_counter()
        answers, counts = zip(*users.map(converse, scripts), strict=True)
        return list(answers), sum(counts), time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--users", type=int, default=8, choices=range(1, 17), metavar="1..16")
    parser.add_argument("--turns", type=int, default=2, choices=range(1, len(FOLLOW_UPS) + 2))
    parser.add_argument("--tokens", type=int, default=32, help="the most in one answer")
    args = parser.parse_args()
    scripts = [[OPENINGS[n % len(OPENINGS)], *FOLLOW_UPS][: args.turns] for n in range(args.users)]
    torch.set_num_threads(os.cpu_count() or 1)
    answers, rates = [], []
    for name, run in (("streamproc", served), ("transformers, in turn", in_turn)):
        texts, count, seconds = run(scripts, args.tokens)
        answers.append([text for each in texts for text in each])
        rates.append(count / seconds)
        print(f"{name}: {count} tokens in {seconds:.1f} s, {rates[-1]:.1f} a second", flush=True)
    equal = sum(ours == theirs for ours, theirs in zip(*answers, strict=True))
    print(
        f"{rates[0] / rates[1]:.2f} times the tokens a second; {equal} of {len(answers[0])} answers are equal"
    )


if __name__ == "__main__":
    main()
