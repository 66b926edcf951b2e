"""Tool calls and reasoning in each dialect, however the text is cut into pieces."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from tensorherd import InvalidRequest
from tensorherd.v1.inference_pb2 import Chat, ChatMessage, Piece, ToolCall
from tensorherd.worker.engine.chat.dialects import DIALECTS, HARMONY, PLAIN, THINKING, dialect_of
from tensorherd.worker.engine.chat.replies import Form, Mode, Reply
from tensorherd.worker.engine.chat.templates import Template
from tests.support.models import SMOL, hub_folder

TOOLS = {"find": {"properties": {"zip": {"type": "string"}, "days": {"type": "integer"}}}, "now": {}}
FIND, NOW = ("find", {"zip": "007", "days": 3}), ("now", {})
ARGUMENTS = json.dumps(FIND[1])
BOTH = f'{{"name": "find", "arguments": {ARGUMENTS}}}', '{"name": "now", "arguments": {}}'


def deep(text):
    return text.replace("|", "\uff5c").replace("_", "\u2581")


DEEP = deep("<|tool_calls_begin|><|tool_call_begin|>%s<|tool_call_end|><|tool_calls_end|>")
ANSWERS = {
    "Hermes": (
        "<tool_call>",
        "Sure.\n<tool_call>\n{}\n</tool_call>\n<tool_call>\n{}\n</tool_call>".format(*BOTH),
        [FIND, NOW],
    ),
    "Qwen3-Coder": (
        "<tool_call><function=",
        "Sure.\n\n<tool_call>\n<function=find>\n<parameter=zip>\n007\n</parameter>\n<parameter=days>\n3\n</parameter>\n"
        "</function>\n</tool_call>",
        [FIND],
    ),
    "GLM": (
        "<tool_call><arg_key>",
        "Sure.<tool_call>find\n<arg_key>zip</arg_key>\n<arg_value>007</arg_value>\n<arg_key>days</arg_key>"
        "<arg_value>3</arg_value>\n</tool_call>",
        [FIND],
    ),
    "Mistral 7B": ("[TOOL_CALLS]", "Sure.[TOOL_CALLS] [{}, {}]".format(*BOTH), [FIND, NOW]),
    "Mistral Small": (
        "[TOOL_CALLS]",
        f"[TOOL_CALLS]find[ARGS]{ARGUMENTS}[TOOL_CALLS]now[CALL_ID]a[ARGS]{{}}",
        [FIND, NOW],
    ),
    "Llama 3": ("<|start_header_id|>ipython", BOTH[0].replace("arguments", "parameters"), [FIND]),
    "Llama 3, tagged": ("<|start_header_id|>ipython", "<|python_tag|>{}; {}".format(*BOTH), [FIND, NOW]),
    "Llama 4": ("<|python_start|>", '[find(zip="007", days=3), now()]', [FIND, NOW]),
    "LFM2": ("<|tool_call_start|>", "<|tool_call_start|>[now()]<|tool_call_end|>Sure.", [NOW]),
    "Granite": ("<|tool_call|>", f"<|tool_call|>[{BOTH[0]}]", [FIND]),
    "DeepSeek V3": (DEEP, DEEP % (deep("function<|tool_sep|>") + f"find\n```json\n{ARGUMENTS}\n```"), [FIND]),
    "DeepSeek V3.1": (DEEP, "Sure." + DEEP % (deep("find<|tool_sep|>") + ARGUMENTS), [FIND]),
    "unknown": ("", BOTH[1], [NOW]),
}


def sorted_out(form, text, cuts=()):
    reply, bounds = Reply(form), sorted({0, *(cut % (len(text) + 1) for cut in cuts)})
    pieces = [Piece(text=text[start:end]) for start, end in zip(bounds, [*bounds[1:], None], strict=True)]
    for piece in pieces:
        reply.sort(piece, last=piece is pieces[-1])
    calls = [(call.name, json.loads(call.arguments)) for piece in pieces for call in piece.tool_calls]
    return "".join(each.reasoning for each in pieces), "".join(each.text for each in pieces), calls


cuts = st.lists(st.integers(0, 400)) | st.just(range(400))


@pytest.mark.parametrize("name", ANSWERS)
@settings(max_examples=15)
@given(cuts, st.sampled_from(["", "<think>\nLet me see.\n</think>\n\n", "Let me see.</think>"]))
def test_each_dialect_gives_its_calls_and_keeps_reasoning_apart(name, cuts, thought):
    template, text, calls = ANSWERS[name]
    first = Mode.THOUGHT if thought.startswith("Let") else Mode.TEXT
    found = sorted_out(Form(dialect_of(template) or PLAIN, THINKING[0], first, TOOLS), thought + text, cuts)
    assert found == ("Let me see." * bool(thought), "Sure." * ("Sure." in text), calls)


@given(cuts)
def test_harmony_is_sorted_by_its_channels(cuts):
    form, thought = (
        Form(HARMONY, None, Mode.HEADER, TOOLS),
        "<|channel|>analysis<|message|>Hm.<|end|>assistant<|channel|>",
    )
    assert sorted_out(form, thought + "final<|message|>{Yes}", cuts) == ("Hm.", "{Yes}", [])
    called = f"commentary to=functions.find <|constrain|>json<|message|>{ARGUMENTS}"
    assert sorted_out(form, thought + called, cuts) == ("Hm.", "", [FIND])


@given(cuts)
def test_what_is_no_call_stays_text_and_a_marker_in_an_argument_ends_nothing(cuts):
    hermes, llama = (Form(dialect_of(ANSWERS[name][0]), tools=TOOLS) for name in ("Hermes", "Llama 3"))
    for form, text in ((hermes, '<tool_call>{"name": "fi'), (hermes, " a <tool b \n"), (llama, '{"name": "Ada"}')):
        assert sorted_out(form, text, cuts) == ("", text, [])
    tricky = '<tool_call>{"name": "find", "arguments": {"zip": "</tool_call>"}}</tool_call>'
    assert sorted_out(hermes, tricky, cuts)[2] == [("find", {"zip": "</tool_call>"})]


@given(st.sampled_from(DIALECTS), st.data(), cuts)
def test_any_text_is_sorted_alike_whole_and_in_pieces(dialect, data, cuts):
    words = [dialect.opener, dialect.closer, *THINKING[0], *BOTH, "<|message|>", *' \n[]{}<>a"(']
    form, text = Form(dialect, THINKING[0], tools=TOOLS), "".join(data.draw(st.lists(st.sampled_from(words))))
    assert sorted_out(form, text, cuts) == sorted_out(form, text)
    assert sorted_out(Form(), text, cuts) == ("", text, [])


@pytest.mark.parametrize("shown", ["| tojson", "", "+ ''", "| items | map('join', '=') | join"])
def test_arguments_in_history_reach_a_template_in_the_form_that_it_wants(shown):
    tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOL))
    shown = f"<tool_call>{{{{ call.function.arguments {shown} }}}}"
    tokenizer.chat_template = "{% for m in messages %}{% for call in m.tool_calls %}" + shown + "{% endfor %}" * 2
    template, call = Template(tokenizer, tokenizer), ToolCall(name="find", arguments='{"zip": "007"}')
    chat = Chat(messages=[ChatMessage(role="assistant", tool_calls=[call])])
    assert template.render(template.conversation(chat)).removeprefix("<tool_call>") == (
        "zip=007" if "items" in shown else call.arguments
    )
    with pytest.raises(InvalidRequest, match="tools cannot be honoured"):
        template.conversation(Chat(messages=chat.messages, tools=["{}"]))


def test_a_template_that_shows_one_system_message_and_one_call_loses_nothing():
    tokenizer = AutoTokenizer.from_pretrained(hub_folder(SMOL))
    tokenizer.chat_template = (
        "{% for m in messages if (m.role != 'system' or m == messages[0]) %}"
        "[{{ m.role }} {{ m.content }}{{ m.tool_calls[0].function.arguments | tojson if m.tool_calls }}]{% endfor %}"
    )
    calls = [ToolCall(id=key, name="f", arguments=f'{{"{key}": 1}}') for key in "ab"]
    messages = [
        ChatMessage(role=role, content=text) for role, text in (("system", "1"), ("system", "2"), ("user", "3"))
    ]
    messages += [ChatMessage(role="assistant", tool_calls=calls)]
    messages += [
        *(ChatMessage(role="tool", tool_call_id=key, content=key) for key in "ab"),
        ChatMessage(role="system", content="4"),
    ]
    shown = (template := Template(tokenizer, tokenizer)).render(template.conversation(Chat(messages=messages)))
    assert shown == '[system 1\n\n2][user 3][assistant {"a": 1}][tool a][assistant {"b": 1}][tool b\n\n4]'
