"""A tiny model and data on disk, for the commands that fine-tune from a configuration file."""

import json
import os
import shlex
import sys
from pathlib import Path

from .support import run

OFFLINE = {
    "HF_HUB_OFFLINE": 1,
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "HF_DATASETS_OFFLINE": 1,
    "DO_NOT_TRACK": 1,
}


def write_model(folder):
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {word: index for index, word in enumerate(["<eos>", "<unk>", *"abcdefgh"])}
    inner = Tokenizer(models.WordLevel(words, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<eos>", pad_token="<eos>"
    )
    config = transformers.LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        bos_token_id=0,
        eos_token_id=0,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_data(folder, as_row):
    """64 different texts, each as the row that ``as_row`` makes of it."""
    folder.mkdir()
    rows = [as_row(f"{first} {second} c d e") for first in "abcdefgh" for second in "abcdefgh"]
    (folder / "train.jsonl").write_text("\n".join(map(json.dumps, rows)))


def write_configuration(path, **values):
    path.write_text(json.dumps(values))  # JSON is YAML too.


def run_line(line, folder, **variables):
    """Run a ``collsafe`` command as typed, with no way to the network and no cache but its own."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    variables |= OFFLINE | {"PATH": path, "HF_HOME": folder / "cache"}
    return run("-m", *shlex.split(line), cwd=folder, timeout=280, **variables)
