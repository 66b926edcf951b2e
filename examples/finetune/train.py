"""Teaches a small model where it lives, with DDP, and publishes the result. It carries on after a lost host.

tensorherd job submit --name tune --nodes 2 --memory 2GiB --workdir examples/finetune --wait -- python train.py
tensorherd deploy herd:smol-tuned
"""

import argparse
import random

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorherd

QUESTIONS = ["Where do you live?", "Where is your home?", "Where are you?", "Where do you run?", "Where are you from?"]
ANSWER = "I live on a herd of small computers."

parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--name", default="smol-tuned", help="It is published as herd:NAME.")
parser.add_argument("--steps", type=int, default=12)
options = parser.parse_args()

tensorherd.init_process_group()
client, rank = tensorherd.Client(), distributed.get_rank()  # The job's token is in the environment.

tokenizer = AutoTokenizer.from_pretrained(options.model)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).requires_grad_(False)
tuned = model.model.layers[-2:].requires_grad_(True)  # Only these, so that a CPU is enough.
optimizer = torch.optim.AdamW(tuned.parameters(), lr=3e-4)
parallel = DistributedDataParallel(model, init_sync=False)  # Every rank has loaded the same weights.

checkpoints = client.checkpoints(f"{options.name}-checkpoints", keep=2, every_steps=3)
state = {"layers": tuned, "optimizer": optimizer}
done = checkpoints.restore(state) or 0

for step in range(done + 1, options.steps + 1):
    question = random.Random(f"{step} {rank}").choice(QUESTIONS)  # After a restart, a step has the same data.
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    answer = tokenizer.encode(ANSWER + tokenizer.eos_token)
    logits = parallel(torch.tensor([prompt.input_ids + answer[:-1]]), logits_to_keep=len(answer)).logits
    loss = torch.nn.functional.cross_entropy(logits[0], torch.tensor(answer))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
    checkpoints.maybe_save(state, step)

checkpoints.wait()
if rank == 0:
    version = client.weights.publish(options.name, model, dtype=torch.bfloat16)
    print(f"published herd:{options.name}@{version}")
distributed.destroy_process_group()
