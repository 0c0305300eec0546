"""Small real training runs, and the loss and the gradient's norm of each of their steps.

The data comes with Python: the text of its language reference, and the source of its library.
"""

import argparse
import copy
import inspect
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
from torch import nn
from torch.nn import functional

Series = dict[str, list[float]]

STEPS = 2400
_WARM_UP_STEPS = 200
_BATCH_SIZES = (4, 8, 16)
_LENGTH = 32
_WIDTH = 32
_CHARACTERS = 128
_DPO_BETA = 0.1
_SAMPLES = 2000


def _encoded(text: str) -> torch.Tensor:
    return torch.tensor(list(" ".join(text.split()).encode("ascii", "ignore")))


def _prose() -> torch.Tensor:
    return _encoded(" ".join(topics.values()))


def _snippets(text: torch.Tensor, count: int, length: int = _LENGTH + 1) -> torch.Tensor:
    starts = torch.randint(len(text) - length, (count, 1))
    return text[starts + torch.arange(length)]


class _LanguageModel(nn.Module):
    """A transformer of one layer, which predicts the next character."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_CHARACTERS, _WIDTH)
        self.positions = nn.Parameter(torch.zeros(_LENGTH, _WIDTH))
        self.layer = nn.TransformerEncoderLayer(
            _WIDTH, 2, 2 * _WIDTH, dropout=0.0, batch_first=True, norm_first=True
        )
        self.head = nn.Linear(_WIDTH, _CHARACTERS)
        self.mask = nn.Transformer.generate_square_subsequent_mask(_LENGTH)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The log-probability of each snippet."""
        hidden = self.embedding(text[:, :-1]) + self.positions
        logits = self.head(self.layer(hidden, self.mask, is_causal=True))
        losses = functional.cross_entropy(
            logits.flatten(0, 1), text[:, 1:].flatten(), reduction="none"
        )
        return -losses.view(len(text), -1).sum(1)


def _train(model: nn.Module, loss_of_step: Callable[[], torch.Tensor], rate: float) -> Series:
    """AdamW with warm-up, linear decay and clipping, as ``transformers.Trainer`` has them."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, fused=True)
    series: Series = {"loss": [], "norm": []}
    for step in range(STEPS):
        factor = min((step + 1) / _WARM_UP_STEPS, (STEPS - step) / (STEPS - _WARM_UP_STEPS))
        optimizer.param_groups[0]["lr"] = rate * factor
        loss = loss_of_step()
        loss.backward()  # type: ignore[no-untyped-call]
        series["loss"].append(loss.item())
        series["norm"].append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        optimizer.zero_grad()
    return series


def record(seed: int) -> dict[str, Series]:
    """One run of each kind. The seed also picks the batch size."""
    torch.manual_seed(seed)
    size = _BATCH_SIZES[seed % len(_BATCH_SIZES)]
    prose = _prose()
    code = _encoded(inspect.getsource(argparse))

    model = _LanguageModel()
    runs = {
        "language model": _train(
            model, lambda: -model(_snippets(prose, size)).mean() / _LENGTH, rate=5e-3
        )
    }

    # Prose or code? It sees each sample many times, and so its loss comes near to zero.
    samples = torch.cat([_snippets(text, _SAMPLES // 2, 4 * _LENGTH) for text in (prose, code)])
    labels = torch.arange(_SAMPLES) // (_SAMPLES // 2)
    classifier = nn.Sequential(
        nn.EmbeddingBag(_CHARACTERS, _WIDTH), nn.Linear(_WIDTH, 64), nn.ReLU(), nn.Linear(64, 2)
    )

    def classifier_loss() -> torch.Tensor:
        rows = torch.randint(_SAMPLES, (4 * size,))
        return functional.cross_entropy(classifier(samples[rows]), labels[rows])

    runs["classifier"] = _train(classifier, classifier_loss, rate=1e-2)

    # DPO teaches the language model to prefer code to prose.
    pairs = torch.stack([_snippets(code, _SAMPLES), _snippets(prose, _SAMPLES)], dim=1)
    with torch.no_grad():
        reference = copy.deepcopy(model)(pairs.flatten(0, 1)).view(-1, 2)

    def dpo_loss() -> torch.Tensor:
        rows = torch.randint(_SAMPLES, (size,))
        rewards = _DPO_BETA * (model(pairs[rows].flatten(0, 1)).view(-1, 2) - reference[rows])
        return -functional.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean()

    runs["DPO"] = _train(model, dpo_loss, rate=1e-3)
    return runs
