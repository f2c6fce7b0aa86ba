"""Token streaming from distilgpt2. Streams join and leave the batch at every step.

Run it here:  python examples/generate.py
Or serve it:  streamproc serve generate=examples/generate.py:Generate
              streamproc call generate '{"prompt": "The river"}'
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
from torch.nn.functional import pad
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import streamproc


class Generate(streamproc.Handler):
    def __init__(self, device: str, model: str = "distilbert/distilgpt2") -> None:
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model).to(device).eval()
        shape = self.model.config
        # One stream's cache: layer, keys or values, head, position, channel.
        self.no_past = torch.zeros(
            shape.n_layer, 2, shape.n_head, 0, shape.n_embd // shape.n_head, device=device
        )

    async def process(self, stream: streamproc.Stream, frame: dict) -> str:
        new, count = self.tokenizer.encode(frame["prompt"]), frame.get("tokens", 20)
        if not 0 < len(new) <= self.model.config.n_positions - count:
            raise streamproc.BadFrame("the prompt is empty, or too long")
        past, tokens = self.no_past, []
        while len(tokens) < count and new != [self.tokenizer.eos_token_id]:
            new, past = await self.step((new, past))
            tokens += new
            stream.emit(self.tokenizer.decode(new))
        return self.tokenizer.decode(tokens)

    # Prompts of one length share a batch, and so do all the streams that are past theirs.
    @streamproc.batched(max_size=32, key=lambda item: len(item[0]))
    def step(self, items: list[tuple[list[int], torch.Tensor]]) -> list[tuple[list[int], torch.Tensor]]:
        new = torch.tensor([tokens for tokens, _ in items], device=self.model.device)
        longest = max(past.shape[3] for _, past in items)
        gaps = [longest - past.shape[3] for _, past in items]
        padded = torch.stack(
            [pad(past, (0, 0, gap, 0)) for (_, past), gap in zip(items, gaps, strict=True)], 2
        )
        positions = (torch.arange(longest + new.shape[1]) - torch.tensor(gaps)[:, None]).to(new.device)
        cache = DynamicCache()
        for layer, (keys, values) in enumerate(padded):
            cache.update(keys, values, layer)
        logits = self.model(
            new, cache, attention_mask=positions >= 0, position_ids=positions[:, longest:]
        ).logits
        grown = torch.stack([torch.stack([layer.keys, layer.values]) for layer in cache.layers])
        best = logits[:, -1].argmax(-1).tolist()
        return [([best[row]], grown[:, :, row, :, gap:]) for row, gap in enumerate(gaps)]


if __name__ == "__main__":
    with streamproc.local(Generate) as client:
        prompts = {"The river": 12, "Once upon a time, in a small town,": 8, "My favourite food is": 16}
        futures = {
            prompt: client.session("generate").submit({"prompt": prompt, "tokens": count})
            for prompt, count in prompts.items()
        }
        for prompt, future in futures.items():
            attempt = None
            for partial in future.partials():
                if partial.attempt != attempt:  # after a crash, the frame starts over
                    attempt = partial.attempt
                    print(f"\n{prompt}", end="")
                print(partial.data, end="", flush=True)
        status = client.status()
        print("\n{items} tokens in {batches} model calls".format(**status["workers"][0]))
