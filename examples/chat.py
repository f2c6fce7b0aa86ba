"""A chat with SmolLM2. A stream is a conversation, a frame is a message, and its answer comes as partials.

Run it here:  python examples/chat.py
Or serve it:  streamproc serve chat=examples/chat.py:Chat
              streamproc call chat '"Name a river."'
"""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import functools
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import streamproc
from streamproc.tensors import KVCache, PagedSequence

CHUNK = 128  # a long prompt is read in pieces, so that the others' answers go on meanwhile


def paged_attention(layer, queries, keys, values, mask, *, batch, scaling, **_):
    by_token = (each[0].transpose(0, 1) for each in (queries, keys, values))
    return batch.attend(layer.layer_idx, *by_token, scaling)[None], None


AttentionInterface.register("streamproc", paged_attention)


def weight_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """The layer's own product, in the order that takes a CPU half as long for a batch of a few tokens."""
    return (layer.weight @ inputs[0].T).T.contiguous()[None]


@dataclass
class Conversation:
    max_tokens: int
    past: PagedSequence
    tokens: list[int] = field(default_factory=list)  # those whose keys and values are in `past`
    messages: list[dict[str, str]] = field(default_factory=list)


class Chat(streamproc.Handler):
    max_streams = 16
    snapshot_frames = 1  # a replay could round otherwise, and remember an answer that was never given

    def __init__(self, device: str, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", context: int = 2048):
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="streamproc"
        ).to(device)
        for layer in self.model.modules():
            if device == "cpu" and isinstance(layer, torch.nn.Linear) and layer.bias is None:
                layer.forward = functools.partial(weight_first, layer)
        self.context, config = context, self.model.config
        shape = config.num_hidden_layers, config.num_key_value_heads, config.head_dim
        self.cache = KVCache(*shape, capacity=(self.max_streams + 1) * context, device=device)

    def open(self, max_tokens: int = 256) -> Conversation:
        if not 0 < max_tokens <= self.context // 2:
            raise streamproc.BadOptions(f"max_tokens must be from 1 to {self.context // 2}")
        return Conversation(max_tokens, self.cache.add())

    def release(self, chat: Conversation) -> None:
        self.cache.remove(chat.past)

    def decode(self, data: str) -> dict[str, str]:
        if not isinstance(data, str) or len(data) > 16 * self.context:
            raise streamproc.BadFrame(f"a frame is a text of up to {16 * self.context} characters")
        return {"role": "user", "content": data}

    async def process(self, stream: streamproc.Stream, message: dict[str, str]) -> str:
        chat = stream.state
        chat.messages, prompt = self.fit([*chat.messages, message], self.context - chat.max_tokens)
        # Only what differs from the cached tokens is read: as a rule, the new message.
        known = len([*takewhile(bool, map(eq, chat.tokens, prompt[:-1]))])
        chat.past.trim(stop=known)
        chat.tokens, unread = prompt[:known], prompt[known:]
        answer, text = [], ""
        while len(answer) < chat.max_tokens and not stream.stopping:
            new, unread = unread[:CHUNK], unread[CHUNK:]
            token = await self.step((chat.past, new))
            chat.tokens += new
            if unread:
                continue
            if token == self.tokenizer.eos_token_id:
                break
            answer.append(token)
            unread = [token]
            # A token may end in the middle of a character.
            whole = self.tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")
            stream.emit(whole[len(text) :])
            text = whole
        chat.messages.append({"role": "assistant", "content": text})
        return text

    def fit(self, messages: list[dict[str, str]], room: int) -> tuple[list[dict[str, str]], list[int]]:
        """The newest turns that fit, and their tokens."""
        while True:
            prompt = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            if len(prompt) <= room:
                return messages, prompt
            if len(messages) == 1:
                raise streamproc.BadFrame(f"the message makes {len(prompt)} tokens; the limit is {room}")
            # Half of the turns go at once, because those that stay must be read again.
            messages = messages[2 * max(1, len(messages) // 4) :]

    @streamproc.batched(max_size=16)
    def step(self, items: list[tuple[PagedSequence, list[int]]]) -> list[int]:
        """Each stream's next token. Prompts of any length and answers share the batch, with no padding."""
        tokens = torch.tensor([[token for _, new in items for token in new]], device=self.model.device)
        with self.cache.extend([past for past, _ in items], [len(new) for _, new in items]) as batch:
            output = self.model(
                tokens,
                position_ids=batch.positions[None],
                logits_to_keep=batch.last,
                use_cache=False,
                batch=batch,
            )
            return output.logits[0].argmax(-1).tolist()


if __name__ == "__main__":
    with streamproc.local(Chat) as client, client.session("chat") as session:
        for message in ["How do volcanoes form?", "Say that more simply."]:
            print(f"\n> {message}")
            future = session.submit(message)
            for partial in future.partials():
                print(partial.data, end="", flush=True)
                if partial.index == 30:
                    future.stop()  # unlike a cancel, this keeps the answer so far in the conversation
        print()
