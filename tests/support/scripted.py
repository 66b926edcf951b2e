"""A real Llama whose weights make each token follow from the one before, so that it says what a test needs."""

import itertools

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.models import SMOL, hub_folder

CALLS = ['{"name": "weather", "arguments": {"city": "Oslo"}}', '{"name": "clock", "arguments": {}}']
TEMPLATE = """{%- if tools %}<|im_start|>system
{% for tool in tools %}{{ tool | tojson }}{% endfor %} Put calls in <tool_call></tool_call>.<|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content }}{% for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% if messages[-1].role == "tool" %}[answer]{% elif markup %}[markup]
{%- elif enable_thinking is false %}<think></think>{% else %}<think>{% endif %}{% endif %}"""
MARKUP = "<img src=x onerror=\"document.title='taken'\"><b>bold</b>"
SCRIPTS = [
    ["<think>", "Hmm", ".", "</think>", "\n\n", "Look", "ing", "<tool_call>", CALLS[0], "</tool_call>", "<|im_end|>"],
    ["[answer]", "It", " rains", "<|im_end|>"],
    ["[markup]", MARKUP, "<|im_end|>"],
]


def save_scripted(folder):
    tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOL))
    tokenizer.add_tokens(["<think>", "</think>", "[answer]", "[markup]", "\n\n", "Hmm", MARKUP, *CALLS])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"], special_tokens=False)
    tokenizer.chat_template = TEMPLATE
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), eos_token_id=2, **sizes))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        pairs = (pair for script in SCRIPTS for pair in itertools.pairwise(script))
        for place, words in enumerate(pairs):
            [token], [following] = (tokenizer.encode(each, add_special_tokens=False) for each in words)
            model.model.embed_tokens.weight[token, place], model.lm_head.weight[following, place] = 1, 5
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
