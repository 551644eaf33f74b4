"""Loads chat exports with Hugging Face's libraries, and prints their rows and how a chat template renders them."""

import json
import sys
from importlib.metadata import distribution

from datasets import Features, Json, List, load_dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

template = distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()), chat_template=template)
features = Features(messages=List(Json()), tools=List(Json()), trajcache=Json())
unlike, alike = sys.argv[1:]
# A large file is read in pieces, and the later ones must fit the types of the first. Here a piece is a line.
for path, options in (
    (unlike, {}),
    (unlike, {"chunksize": 1, "features": features}),
    (alike, {"chunksize": 1}),
):
    rows = list(load_dataset("json", data_files=path, split="train", **options))
    for row in rows:
        row["text"] = tokenizer.apply_chat_template(row["messages"], tools=row["tools"], tokenize=False)
    print(json.dumps(rows, default=str))
