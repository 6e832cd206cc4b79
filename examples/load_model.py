"""Load a Hugging Face model's weights with memferry, and check it against transformers' own loading.

    python examples/load_model.py [MODEL]

MODEL is a text encoder's folder or its name on the Hub; by default, sentence-transformers/all-MiniLM-L6-v2.
"""

import sys
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModel, AutoTokenizer

import memferry as mf

SENTENCES = ["The ferry leaves at noon.", "Weights cross to the GPU at the speed of the link."]


def main(name: str = "sentence-transformers/all-MiniLM-L6-v2") -> None:
    folder = name
    if not Path(name).is_dir():
        folder = snapshot_download(name, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(folder)).eval()

    weights = model.state_dict()
    started = time.perf_counter()
    # names= passes over what the file has and the model does not, such as an older release's buffers.
    mf.load(folder, out=weights, names=weights)
    seconds = time.perf_counter() - started

    reference = AutoModel.from_pretrained(folder).to(model.device).eval()
    tokens = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="pt")
    with torch.no_grad():
        ours, theirs = model(**tokens.to(model.device)), reference(**tokens.to(model.device))
    if not all(torch.equal(ours[key], theirs[key]) for key in theirs):
        sys.exit("the outputs differ")
    nbytes = sum(tensor.nbytes for tensor in weights.values())
    print(f"{len(weights)} tensors, {nbytes:,} bytes, went to {model.device} in {seconds * 1000:.0f} ms.")
    print("The outputs are exactly those of from_pretrained.")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except (OSError, KeyError, ValueError, mf.Error) as error:
        sys.exit(f"error: {error}")
