"""The decoder's last layer: the likeliest next tokens. In small models it is most of a step's weights."""

import functools
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from streamproc_speech._whisper.layers import Layer, WhisperWeights
from streamproc_speech._whisper.step import CHOICES
from streamproc_speech._whisper.vocabulary import Vocabulary

# int8 moves a logit by about 0.15, so the likeliest tokens stay within a shortlist of this length.
_SHORTLIST = 4 * CHOICES


class TopTokens(NamedTuple):
    tokens: Tensor
    #: Among text tokens alone.
    log_probabilities: Tensor
    no_speech: Tensor
    language: Tensor
    language_probability: Tensor


class LogitsHead:
    """On a CPU, int8 weights only pick a shortlist, which the real weights then score."""

    def __init__(self, weights: WhisperWeights, vocabulary: Vocabulary, embeddings: Tensor) -> None:
        self._vocabulary = vocabulary
        whole = weights.tensor("proj_out.weight") if "proj_out.weight" in weights.tensors else embeddings
        self._text = whole[: vocabulary.end + 1]
        self._controls = whole[vocabulary.start : vocabulary.no_speech + 1]
        self._bias = self._text.new_zeros(len(self._text))
        self._bias[vocabulary.suppressed] = -torch.inf
        self._rough = _int8(self._text) if whole.device.type == "cpu" and _has_int8_kernel() else None

    def __call__(self, x: Tensor) -> TopTokens:
        if self._rough is None:
            logits = torch.addmm(self._bias, x, self._text.T).float()
            best, tokens = logits.topk(CHOICES)
            total = logits.logsumexp(-1)
        else:
            logits = self._rough(x).add_(self._bias)
            shortlist = logits.topk(_SHORTLIST).indices
            exact = (self._text[shortlist] * x[:, None]).sum(-1) + self._bias[shortlist]
            best, places = exact.topk(CHOICES)
            tokens = shortlist.gather(1, places)
            total = logits.scatter_(1, shortlist, exact).sub_(best[:, :1]).exp_().sum(-1).log_() + best[:, 0]
        controls = (x @ self._controls.T).float()
        no_speech = (controls[:, -1] - total.logaddexp(controls.logsumexp(-1))).exp()
        languages = self._vocabulary.language_tokens
        share, language = controls[:, 1 : 1 + len(languages)].softmax(-1).max(-1)
        return TopTokens(tokens, best - total[:, None], no_speech, language + languages.start, share)


def _int8(weight: Tensor) -> Layer:
    # The embeddings share a large mean. It is taken out, or it would use up int8's few levels.
    common = weight.mean(0)
    weight = weight - common
    scales = weight.abs().amax(1).clamp(min=1e-8).double() / 127
    with warnings.catch_warnings():
        # These kernels are deprecated. Where torch no longer has them, the real weights are used throughout.
        warnings.simplefilter("ignore")
        rounded = torch.quantize_per_channel(weight, scales, torch.zeros_like(scales).long(), 0, torch.qint8)
        packed = torch.ops.quantized.linear_prepack(rounded, None)
    extremes = torch.tensor([-1.0, 1.0]).repeat(1, weight.shape[1] // 2)

    def product(x: Tensor) -> Tensor:
        # The kernel takes one scale from the whole batch's range. With each line scaled to its own peak, and
        # a line of extremes added, that range is always the same, so no stream affects another.
        peaks = x.abs().amax(1, keepdim=True).clamp(min=1e-8)
        lines = torch.cat([(x / peaks).nan_to_num(), extremes])
        scaled: Tensor = torch.ops.quantized.linear_dynamic(lines, packed, True)
        return torch.addcmul((x @ common)[:, None], scaled[:-1], peaks)

    return product


@functools.cache
def _has_int8_kernel() -> bool:
    try:
        _int8(torch.eye(2))(torch.ones(1, 2))
    except (AttributeError, RuntimeError):
        return False
    return True
