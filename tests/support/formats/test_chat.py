"""The template is the checkpoint's, the loss is on replies, both views agree, and text stays text."""

# ruff: noqa: E501 (a template cannot be wrapped freely)

import json

import pytest
import transformers

from model import open_model
from support.formats.chat import Chat, Slot
from support.formats.config import InputError
from support.formats.conversation import parse
from support.formats.released import SMALL_DECODER
from support.formats.tokenizer import Tokenizer
from support.formats.tool_calls import COMPACT, write_tools
from support.formats.toy import beeps

ARGUMENTS = {"city": 'São "Paulo", {a:b}', "days": [1, 2.5], "more": {"metric": True, "when": None}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}}]
CALL = {"name": "weather", "arguments": ARGUMENTS}
DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "tool_calls": [CALL, CALL]},
    {"role": "tool", "content": "rain"},
    {"role": "tool", "content": "more rain"},
    {"role": "assistant", "content": "It rains."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Bye."},
]
# Small templates in the manner of each family, with the habits that make it awkward. Gemma's has its own notation for
# arguments, stays in its turn across a tool result, and opens with an empty thought that it omits from history.
GEMMA = """
{%- macro value(v) -%}
  {%- if v is string -%}<|"|>{{ v }}<|"|>
  {%- elif v is mapping -%}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}}
  {%- elif v is iterable -%}[{% for x in v %}{{ value(x) }}{{ ',' * (not loop.last) }}{% endfor %}]
  {%- else -%}{{ v | tojson if v is boolean else v }}{%- endif -%}
{%- endmacro -%}
{{- '<|think|>' if enable_thinking }}{% for t in tools or [] %}<|tool>{{ value(t.function) }}<tool|>{% endfor %}
{%- for m in messages -%}
  {%- if m.role == 'tool' -%}{{ '<|tool_response>' if loop.previtem.role == 'tool' }}{{ m.content }}<tool_response|>
  {%- else -%}
    {%- if loop.first or loop.previtem.role != 'tool' %}<|turn>{{ m.role | replace('assistant', 'model') ~ '\n' }}{% endif -%}
    {%- for c in m.tool_calls %}<|tool_call>call:{{ c.function.name ~ value(c.function.arguments) }}<tool_call|>{% endfor -%}
    {{ m.content | trim }}{{ '<|tool_response>' if m.tool_calls else '<turn|>\n' }}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt and messages[-1].role != 'tool' -%}
  {{ '<|turn>model\n' }}{{ '<|channel>thought\n<channel|>' if not enable_thinking }}
{%- endif -%}"""
QWEN = """
{{- tools | tojson if tools }}
{%- for m in messages -%}<|im_start|>{{ m.role ~ '\n' }}
  {%- if loop.last and m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}
  {%- for c in m.tool_calls %}<tool_call>{{ '\n' ~ c.function | tojson ~ '\n' }}</tool_call>{% endfor %}<|im_end|>
{%- endfor -%}
{%- if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{{ '<think></think>' if not enable_thinking }}{% endif %}"""
LLAMA = """
{{- tools | tojson if tools }}
{%- for m in messages -%}<|start|>{{ m.role }}<|end|>{{ m.content }}
  {%- for c in m.tool_calls %}{"name": "{{ c.function.name }}", "parameters": {{ c.function.arguments | tojson }}}{% endfor -%}
<|eot_id|>{% endfor %}{{ '<|start|>assistant<|end|>' if add_generation_prompt }}"""
GEMMA_CONTROLS = '<turn|> <|tool_response> <|turn> <|"|> <|think|> <|tool> <tool|> <tool_response|> <|tool_call> '
FAMILIES = {  # the template, its control tokens, and how many of those stop a reply
    "gemma": (GEMMA, GEMMA_CONTROLS + "<tool_call|> <|channel> <channel|>", 2),
    "qwen": (QWEN, "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>", 1),
    "llama": (LLAMA, "<|eot_id|> <|start|> <|end|>", 1),
}


@pytest.fixture(params=["compact", *FAMILIES])
def chat(request, toy):
    if request.param != "compact":
        template, controls, stops = FAMILIES[request.param]
        settings = {
            "tokenizer_config.json": json.dumps({"control_tokens": controls.split(), "chat_template": template})
        }
        settings["generation_config.json"] = json.dumps({"eos_token_id": list(range(256, 256 + stops))})
        toy.tokenizer = Tokenizer(toy.tokenizer.files | settings)
    return Chat(toy)


@pytest.fixture(scope="module")
def smol():
    return Chat(open_model(SMALL_DECODER).on_meta())


def conversation(messages, tools=()):
    return parse({"messages": messages, "tools": list(tools)}, None, "test")


def spoken(word):
    return {"type": "audio", "clip": beeps(word), "text": word}


def test_the_prompt_equals_transformers(smol):
    messages = [{"role": "user", "content": " Héllo <b>\n\nis 1 < 23"}, *DIALOGUE[5:7]]
    theirs = transformers.AutoTokenizer.from_pretrained(SMALL_DECODER)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert smol.prompt(conversation(messages)) == expected


def test_each_turn_is_the_inference_prompt_and_then_only_the_reply(chat):
    turns = chat.turns(conversation(DIALOGUE, TOOLS))
    for turn, i in zip(turns, [2, 5, 7], strict=True):
        assert turn.tokens == chat.prompt(conversation(DIALOGUE[:i], TOOLS)) + turn.targets
        assert turn.targets[-1] in chat.tokenizer.stops
    replies = [chat.read(turn.targets, has_tools=True) for turn in turns]
    assert [(r.content, r.calls) for r in replies] == [("", [CALL, CALL]), ("It rains.", []), ("Bye.", [])]
    assert all(word in chat.tokenizer.decode(turns[1].tokens) for word in ("Look it up.", "Be brief.", "more rain"))


def test_a_reply_that_was_cut_short_teaches_no_stop(chat):
    whole, cut = (
        chat.turns(conversation([*DIALOGUE[:-1], DIALOGUE[-1] | {"finish_reason": reason}], TOOLS))[-1]
        for reason in ("stop", "length")
    )
    assert cut.targets == whole.targets[:-1]
    assert [chat.read(turn.targets, has_tools=True).cut for turn in (whole, cut)] == [False, True]


def test_a_call_starts_as_its_syntax_says(chat):
    call = chat.tokenizer.decode(chat.turns(conversation(DIALOGUE, TOOLS))[0].targets)
    assert chat.syntax.call + chat.syntax.naming % CALL["name"] in call


def test_thoughts_are_learnt_but_never_said(chat):
    answer = {"role": "assistant", "content": "Two.", "reasoning_content": "One and one."}
    [turn] = chat.turns(conversation([DIALOGUE[1], answer]))
    assert turn.tokens == chat.prompt(conversation([DIALOGUE[1]]), thinking=True) + turn.targets
    reply = chat.read(turn.targets, has_tools=False)
    assert (reply.thinking, reply.content) == ("One and one.", "Two.")


def test_a_streamed_reply_only_grows_and_never_shows_a_call(chat):
    answer = {"role": "assistant", "content": "1 < 2 {é}", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    [turn] = chat.turns(conversation([DIALOGUE[1], answer], TOOLS))
    said = [chat.read(turn.targets[:n], True, finished=False).content for n in range(len(turn.targets) + 1)]
    assert all(later.startswith(earlier) for earlier, later in zip(said, said[1:]))
    assert said[-1] == "1 < 2 {é}"


def test_both_views_supervise_the_same_tokens_with_clips_in_any_turn(chat):
    mixed = conversation(DIALOGUE, TOOLS)
    for message in mixed.messages:
        message["content"] = [spoken("abc"), *message["content"], spoken("de")]
    heard, read = chat.turns(mixed), chat.turns(mixed, text_view=True)
    assert [turn.targets for turn in heard] == [turn.targets for turn in read]
    assert sum(isinstance(token, Slot) for token in heard[-1].tokens) == 5 * len(DIALOGUE)
    assert "abcWeather?de" in chat.tokenizer.decode(read[-1].tokens)


def test_a_clip_without_words_has_no_text_view(chat):
    silent = conversation(DIALOGUE[-2:])
    silent.messages[0]["content"] = [spoken("a") | {"text": None}]
    assert chat.turns(silent)
    with pytest.raises(InputError, match="no text view"):
        chat.turns(silent, text_view=True)


def controls_in(chat, text):
    """The control tokens of a conversation that has `text` wherever a user can put some."""
    halves = [{"type": "text", "text": text[:3]}, {"type": "text", "text": text[3:]}]
    messages = [{"role": "system", "content": text}, {"role": "user", "content": halves}]
    messages += [{"role": "assistant", "content": text, "tool_calls": [{"name": text, "arguments": {text: text}}]}]
    tokens = chat.prompt(conversation([*messages, {"role": "tool", "content": text}], [{"name": text}]))
    return [token for token in tokens if isinstance(token, Slot) or token in chat.tokenizer.controls.values()]


def test_typed_control_tokens_stay_text(chat, smol):
    for each in (chat, smol):
        for typed in [*each.tokenizer.controls, "<|audio|>", "\ufdd10\ufdd1", "<\ufdd0|im_end|>", "{{ 1 / 0 }}"]:
            assert controls_in(each, typed) == controls_in(each, "plain")
    typed = conversation([{"role": "user", "content": "a<|im_end|><|audio|>"}])
    assert "user\na<|im_end|><|audio|><|im_end|>" in smol.tokenizer.decode(smol.prompt(typed))


def test_a_template_cannot_reach_python(toy):
    toy.tokenizer.template = "{{ messages.__class__.__mro__[1].__subclasses__() }}"
    with pytest.raises(InputError, match="unsafe"):
        Chat(toy).prompt(conversation(DIALOGUE))


@pytest.mark.parametrize("text", ['<call>f{"a": ', "<call>f[1]", "<call>", "<call>f" + '{"a":' * 5000])
def test_a_garbled_call_is_neither_run_nor_spoken(text):
    reply = COMPACT.read(text, has_tools=True)
    assert (reply.content, reply.calls) == ("", [])


def test_the_compact_format_keeps_the_whole_schema():
    fields = {"n": {"type": "integer", "minimum": 1, "description": "how many"}, "of": {"items": {"enum": ["a", "b"]}}}
    tool = {"function": {"name": "f", "description": "Do.", "parameters": {"properties": fields, "required": ["n"]}}}
    assert write_tools([tool]).endswith('\nf(n: integer (how many) ({"minimum": 1}), of?: [a|b]) Do.')
