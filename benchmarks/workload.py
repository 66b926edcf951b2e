"""What every contestant in the serving benchmarks is asked to do."""

import os
import random
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT_TOKENS, NEW_TOKENS, LONG_TOKENS = 128, 64, 2048
CORES = sorted(os.sched_getaffinity(0))[:2]

BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": True}
_SMALL = {
    "hidden_size": 1024,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 128,
}
EXPERTS = _SMALL | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384}
HYBRID = _SMALL | {"intermediate_size": 3584, "linear_num_key_heads": 16, "linear_num_value_heads": 16}
"""For Qwen3.5: three layers in four are gated delta nets."""

_CODE = """def read_orders(path):
    orders = []
    with open(path, encoding="utf-8") as file:
        for line in file:
            name, count, price = line.strip().split(",")
            orders.append({"name": name, "count": int(count), "price": float(price)})
    return orders


def total_price(orders, discount=0.0):
    total = sum(order["count"] * order["price"] for order in orders)
    if total > 100:
        total = total * (1 - discount)
    return round(total, 2)
"""
_LETTER = (
    "Thank you for you're order of the garden table, wich left our warehouse on Monday morning. The driver will call "
    "about an hour before he arrives, and can carry the parcel as far as your front door. Please check that all four "
    "legs and the bag of screws are in the box, and tell us within seven days if anything is missing or damaged. We "
    "recomend that you oil the wood twice a year, and keep the table under cover during the winter months."
)
_CONFIG = """{
  "name": "inventory",
  "port": 8080,
  "database": {"host": "localhost", "user": "shop", "pool_size": 10, "timeout_seconds": 30},
  "logging": {"level": "info", "file": "inventory.log", "keep_days": 14},
  "features": {"search": true, "exports": false, "notifications": true}
}"""
EDITS = {
    "code": f"```python\n{_CODE}```\nRename the function total_price to order_total. Reply with the whole code.",
    "letter": f"Correct the spelling in this text, and change nothing else:\n\n{_LETTER}",
    "JSON": f"```json\n{_CONFIG}\n```\nChange the port to 9090. Reply with the whole JSON.",
}
STORY = "Write a story about a lighthouse keeper."


def prompts(streams: int, length: int = PROMPT_TOKENS) -> list[list[int]]:
    """Random, so that no two share a prefix."""
    return [[random.randrange(100, 30000) for _ in range(length)] for _ in range(streams)]


def hub_folder(name: str = MODEL) -> Path:
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"]))


def random_model(folder: Path, kind: str, *, tokenizer: bool = False, **sizes: object) -> Path:
    """Saves a model with random weights in bfloat16, unless the folder has it."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    if not (folder / "config.json").exists():
        config = AutoConfig.for_model(kind, **{"vocab_size": 49152, "max_position_embeddings": 8192, **sizes})
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.to_empty(device="cpu").tie_weights()
        values = (torch.randn(2**22 + 1) * 0.02).bfloat16()  # Drawing billions would take minutes.
        for parameter in model.parameters():
            for part in parameter.data.view(-1).split(len(values)):
                part.copy_(values[: len(part)] + (parameter.ndim == 1))
            values = values.roll(12345)
        model.save_pretrained(folder)
        for file in hub_folder().glob("tokenizer*") if tokenizer else ():
            shutil.copy(file, folder)
    return folder
