"""A Whisper folder with random weights, made without a network, for checking and timing the arithmetic."""

from pathlib import Path

#: Width, layers and heads. "toy" is for tests.
SIZES = {"toy": (32, 2, 2), "tiny": (384, 4, 6), "base": (512, 6, 8), "small": (768, 12, 12)}


def write(folder: Path, size: str = "tiny", **overrides: object) -> Path:
    """The model never ends a sentence, so each window is decoded to its limit of 16 + 30 tokens a second."""
    import tokenizers
    import torch
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    width, layers, heads = SIZES[size]
    text_tokens = 500 if size == "toy" else 50257
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces = alphabet + [f"\u0120w{number}" for number in range(text_tokens - len(alphabet))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    controls = "endoftext startoftranscript en de translate transcribe startofprev nospeech notimestamps"
    tokenizer.add_special_tokens([f"<|{name}|>" for name in controls.split()])

    shape = {"layers": layers, "attention_heads": heads, "ffn_dim": 4 * width}
    settings = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in shape.items()}
    settings |= {f"{name}_token_id": text_tokens for name in ("pad", "bos", "eos")}
    settings |= {"decoder_start_token_id": text_tokens + 1, "begin_suppress_tokens": None}
    settings |= {"d_model": width, "vocab_size": text_tokens + 1608, **overrides}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        WhisperForConditionalGeneration(WhisperConfig(**settings)).half().save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
