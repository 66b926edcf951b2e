"""Calls a deployment named smol through the official openai client, with a key that can do nothing else."""

from openai import OpenAI

from tensorherd import Client

with Client() as herd:
    key = herd.create_token("example", "infer", ttl="10m", models=["smol"])
    try:
        api = OpenAI(base_url=f"{herd.status().http_url}/v1", api_key=key)
        asked = [{"role": "user", "content": "What is the capital of France?"}]
        print(api.chat.completions.create(model="smol", messages=asked, temperature=0).choices[0].message.content)
    finally:
        herd.revoke_token("example")
