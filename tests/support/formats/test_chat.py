"""The template is the checkpoint's, the loss is on replies, both views agree, and text stays text.

The templates are the real ones, from the files of the `trl` package. Their vocabularies are small stand-ins.
"""

import copy
import functools
import importlib.metadata
import json
import random
from datetime import datetime

import pytest
import tokenizers
import transformers

import generate
from model import open_model
from support.formats.chat import Chat, Slot, as_message
from support.formats.config import InputError
from support.formats.conversation import parse
from support.formats.guesses import Guesser
from support.formats.released import SMALL_DECODER
from support.formats.tokenizer import CHATML, TOOL_TEMPLATE, Tokenizer, read_tokenizer
from support.formats.tool_calls import COMPACT, GEMMA, LLAMA, QWEN, write_tools
from support.formats.toy import beeps

ARGUMENTS = {"city": 'São "Paulo", {a:b}', "days": [1, 2.5], "more": {"metric": True, "when": None}}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}}]
CALL = {"name": "weather", "arguments": ARGUMENTS}
DIALOGUE = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "more rain"},
    {"role": "assistant", "content": "It rains."},
    {"role": "user", "content": "Thanks"},
    {"role": "assistant", "content": "Bye."},
]
ASKED = DIALOGUE[1]
# Each family's control tokens, how many of the first of them stop a reply, and its syntax.
FAMILIES = {
    "gemma": (
        '<turn|> <|tool_response> <|turn> <|"|> <|think|> <|tool> <tool|> <tool_response|> <|tool_call> <tool_call|> '
        "<|channel> <channel|>",
        2,
        GEMMA,
    ),
    "qwen": ("<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call> <tool_response>", 1, QWEN),
    "llama": ("<|eot_id|> <|eom_id|> <|start_header_id|> <|end_header_id|> <|python_tag|>", 2, LLAMA),
    "mistral": ("</s> [TOOL_CALLS] [TOOL_RESULTS]", 1, COMPACT),
    "smollm": ("<|im_end|> <|im_start|>", 1, COMPACT),
}
MAIN = ["gemma4_v10", "qwen3", "qwen3_thinking_2507", "qwen2_5", "llama3_1", "mistral_7b_v0_3", "smollm2"]
OTHERS = [
    *("gemma4", "gemma4_v5", "gemma4_v6", "gemma4_v9", "gemma4_v10_training"),
    *("qwen3_v2", "qwen3_instruct_2507", "qwen3_training", "llama3_2", "mistral", "mistral_v2", "mistral_nemo"),
]


def real_template(name):
    return importlib.metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text("utf-8")


def family(name):
    return next(value for prefix, value in FAMILIES.items() if name.startswith(prefix))


@functools.cache
def vocabulary(name):
    """A small BPE with the family's control tokens: over bytes, or for Mistral in the manner of SentencePiece."""
    bpe = tokenizers.Tokenizer(tokenizers.models.BPE())
    if name.startswith("mistral"):
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=True)
        bpe.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(i) for i in range(256)]
    else:
        bpe.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        bpe.decoder = tokenizers.decoders.ByteLevel()
        alphabet = bpe.pre_tokenizer.alphabet()
    controls = [*family(name)[0].split(), "<s>"]
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=controls, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(["It rains. Be brief. One moment. The weather in the city"], trainer)
    return bpe.to_str()


def chat_with(model, name, template=None, files=None):
    controls, stops, _ = family(name)
    settings = {"bos_token": "<s>", "eos_token": controls.split()[0], "chat_template": template or real_template(name)}
    model = copy.copy(model)
    model.tokenizer = Tokenizer(
        {
            "tokenizer.json": vocabulary(name),
            "tokenizer_config.json": json.dumps(settings),
            "generation_config.json": json.dumps({"eos_token_id": list(range(stops))}),
        }
        | (files or {})
    )
    return Chat(model)


def oracle(name):
    """`transformers`' apply_chat_template, from a conversation to its tokens."""
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(vocabulary(name)),
        bos_token="<s>",
        eos_token=family(name)[0].split()[0],
        chat_template=real_template(name),
    )

    def apply(chat, **options):
        messages = [m | {"content": "".join(part["text"] for part in m["content"])} for m in chat.messages]
        return theirs.apply_chat_template(messages, tools=chat.tools or None, return_dict=False, **options)

    return apply


@pytest.fixture(params=MAIN)
def chat(request, toy):
    return chat_with(toy, request.param)


@pytest.fixture(scope="module")
def smol():
    return Chat(open_model(SMALL_DECODER).on_meta())


def conversation(messages, tools=()):
    return parse({"messages": messages, "tools": list(tools)}, None, "test")


def spoken(word):
    return {"type": "audio", "clip": beeps(word), "text": word}


def read(chat, turn, length=None):
    """A turn's reply as if the model had generated it, or its first `length` tokens."""
    return chat.read(turn.targets[:length], True, finished=length is None, prompt=turn.tokens[: turn.supervised[0]])


def says(content="", **fields):
    return {"role": "assistant", "content": content} | fields


def generated_chat(rng, name, awkward):
    """Rounds of a question, some calls and an answer. Each reply and each thought has a number of its own.

    An awkward chat also has what `transformers` does not render rightly: control tokens typed as text, thoughts
    inside the content, and words before a call.
    """
    controls, _, syntax = family(name)
    phrases = ["It rains.", "São Paulo", "1 < 2", "{a: b}", "[1]", 'a "b"', "x\ny", "name", '{"name": "Ann", "age": 3}']
    phrases += [f"a {control} b" for control in controls.split() if awkward and control != "<think>"]
    numbers = iter(range(100, 1000))
    thinks = rng.random() < 0.5

    def text():
        return f"{rng.choice(phrases)} #{next(numbers)}"

    def value(depth):
        kinds = [text, lambda: rng.choice([None, True, 0, -2.5, 1e-07, "", "<call>", "<think>"][: 6 + 2 * awkward])]
        kinds += [lambda: [value(depth - 1)], lambda: {"name": value(depth - 1), "b c": value(depth - 1)}] * (depth > 0)
        return rng.choice(kinds)()

    def add_reply(words, calls):
        thought = text() if thinks and rng.random() < 0.6 else ""
        replies.append((thought, words, calls))
        if thought and awkward and "</think>" not in thought and rng.random() < 0.5:
            words, thought = f"<think>\n{thought}\n</think>\n\n{words}", ""
        messages.append(says(words, reasoning_content=thought, tool_calls=calls))

    messages = [{"role": "system", "content": text()}] * rng.randrange(2)
    replies = []
    tools = TOOLS * (rng.random() < 0.7 and (awkward or syntax is not COMPACT))
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        for _ in range(rng.randrange(3) if tools else 0):
            if rng.random() < 0.3 and not name.startswith("mistral"):  # whose roles have to alternate
                add_reply(text(), [])
            count = 1 if syntax is LLAMA else rng.randint(1, 2)
            calls = [{"name": "weather", "arguments": {"city": value(2)} if rng.random() < 0.9 else {}}] * count
            add_reply(text() if (awkward or syntax is QWEN) and rng.random() < 0.5 else "", calls)
            messages += [{"role": "tool", "content": text()} for _ in calls]
        add_reply(text(), [])
    return conversation(messages, tools), replies


@pytest.mark.parametrize("name", MAIN + OTHERS)
def test_each_reply_bears_loss_once_and_reads_back_as_itself(toy, name):
    chat = chat_with(toy, name)
    assert chat.syntax is family(name)[2]
    for seed in range(40 if name in MAIN else 10):
        whole, replies = generated_chat(random.Random(seed), name, awkward=True)
        turns = chat.turns(whole, pack_tokens=10_000)
        assert [(r.thinking, r.content, r.calls) for r in (read(chat, turn) for turn in turns)] == replies
        learnt = "".join(chat.tokenizer.decode(turn.targets) for turn in turns)
        assert learnt.count("#") == json.dumps(replies).count("#")
        thinking = any(thought for thought, _, _ in replies)
        places = [i for i, message in enumerate(whole.messages) if message["role"] == "assistant"]
        for turn, i in zip(turns, places, strict=True):
            asked = parse(whole.row | {"messages": whole.row["messages"][:i]}, None, "")
            assert turn.tokens == chat.prompt(asked, thinking) + turn.targets


@pytest.mark.parametrize("name", MAIN + OTHERS)
def test_every_prompt_equals_transformers(toy, name):
    chat, theirs = chat_with(toy, name), oracle(name)
    for seed in range(10):
        whole, _ = generated_chat(random.Random(seed), name, awkward=False)
        while whole.messages.pop() and len(whole.messages) > 1:
            if whole.messages[-1]["role"] != "assistant":
                thinking = seed % 2 == 1
                expected = theirs(whole, add_generation_prompt=True, enable_thinking=thinking)
                assert chat.prompt(whole, thinking) == expected


@pytest.mark.parametrize("name", MAIN)
def test_a_prompt_and_its_reply_equal_the_finished_chat_of_transformers(toy, name):
    chat, theirs = chat_with(toy, name), oracle(name)
    thinking = name.startswith(("gemma", "qwen3"))
    thought = {"reasoning_content": "Hm."} if thinking else {}
    calling = [] if chat.syntax is COMPACT else [says(tool_calls=[CALL], **thought), DIALOGUE[3]]
    messages = [ASKED, *calling, says("It rains.", **thought)]
    for end in {2, len(messages)}:
        whole = conversation(messages[:end], TOOLS if calling else [])
        tokens = chat.turns(whole)[-1].tokens
        finished = chat.tokenizer.decode(theirs(whole, enable_thinking=thinking))
        assert chat.tokenizer.decode(tokens) == finished.rstrip("\n")


@pytest.mark.parametrize("name", ["gemma4_v10", "gemma4_v9", "gemma4"])
def test_gemma_speaks_before_its_call_and_its_turn_stays_open(toy, name):
    chat = chat_with(toy, name)
    messages = [ASKED, says("One moment.", tool_calls=[CALL, CALL]), *DIALOGUE[3:4] * 2, says("It rains.")]
    call, answer = chat.turns(conversation(messages, TOOLS))
    assert chat.tokenizer.decode(call.targets).startswith("One moment.<|tool_call>")
    text = chat.tokenizer.decode(answer.tokens)
    assert "<|turn>model\nOne moment.<|tool_call>" in text and text.count("One moment.") == 1
    assert text.endswith("<tool_response|>It rains.<turn|>")


@pytest.mark.parametrize(
    "message",
    [
        says("<think>\nAdd.\n</think>\n\nFour."),
        says(" <think>Add.</think>Four."),
        says("Add.\n</think>\nFour."),
        says("Four.<think>Add.</think>"),
        says("<think>Add.</think> Four.", reasoning_content="Add."),
        says("<think>\n\n</think>\n\nFour.", reasoning_content="Add."),
    ],
)
def test_a_thought_in_the_content_is_the_same_thought(chat, message):
    plain = says("Four.", reasoning_content="Add.")
    assert chat.turns(conversation([ASKED, message] * 2)) == chat.turns(conversation([ASKED, plain] * 2))


def test_a_generated_reply_can_be_learnt_as_it_was_written(chat):
    whole = conversation([ASKED, says("One moment.", reasoning_content="Hm.", tool_calls=[CALL])], TOOLS)
    [turn] = chat.turns(whole)
    whole.messages[1] = as_message(read(chat, turn))
    assert chat.turns(whole) == [turn]


def test_once_a_tool_is_named_only_its_values_are_left_to_the_model(chat):
    call = {"name": "weather", "arguments": {"city": "Ulm"}}
    whole = conversation([ASKED, {"role": "assistant", "tool_calls": [call]}], TOOLS)
    [turn] = chat.turns(whole)
    guesser, reply, unguessed = Guesser(chat, turn.tokens[: turn.supervised[0]], whole.tools), [], []
    while rest := turn.targets[len(reply) :]:
        right = generate.common_length(guesser.guess(reply), rest)
        reply += rest[: right + 1]
        unguessed += rest[right : right + 1]
    assert chat.decode(unguessed).startswith("Ulm") and len(unguessed) <= len("Ulm") + 1 < len(reply) / 4


@pytest.mark.parametrize(("written", "expected"), [("Hm.\n</think>\n\nYes.<|im_end|>", "Yes."), ("Hm, wh", "")])
def test_generate_never_returns_a_thought_that_the_prompt_opened(toy, monkeypatch, written, expected):
    chat = chat_with(toy, "qwen3_thinking_2507")
    monkeypatch.setattr(generate, "decode", lambda *_: [[chat.encode(written, []).tokens]])
    assert generate.reply(chat.model, "Hi") == expected


@pytest.mark.parametrize(
    "written",
    [
        '<|python_tag|>{"name": "lamp", "parameters": {"on": true}}<|eom_id|>',
        '{"type": "function", "name": "lamp", "parameters": {"on": true}}',
        '{"name":"lamp","arguments":{"on":true}}',
        '{\n  "parameters": {"on": true},\n  "name": "lamp"\n}',
        '{"type": "function", "function": {"name": "lamp", "arguments": "{\\"on\\": true}"}}',
        '{"function": "lamp", "parameters": {"on": true}}',
        '```json\n[{"name": "lamp", "parameters": {"on": true}}]\n```',
        '<function=lamp>{"on": true}</function>',
        '{"name": "lamp", "parameters": {"on": true}}; {"name": "lamp", "parameters": {"on": true}}',
    ],
)
def test_each_of_llamas_spellings_is_a_call_and_is_never_spoken(toy, written):
    chat = chat_with(toy, "llama3_1")
    tokens = chat.encode(written, []).tokens
    reply = chat.read(tokens, has_tools=True)
    assert (reply.content, reply.calls) == ("", [{"name": "lamp", "arguments": {"on": True}}] * written.count("lamp"))
    assert not any(chat.read(tokens[:n], True, finished=False).content for n in range(len(tokens)))


def test_a_schema_keeps_its_definitions(chat):
    schema = {"type": "object", "properties": {"size": {"$ref": "#/$defs/Size"}}, "$defs": {"Size": {"enum": ["huge"]}}}
    prompt = chat.prompt(conversation([ASKED], [{"name": "order", "parameters": schema}]))
    assert chat.tokenizer.decode(prompt).count("huge") == 1


def test_a_template_sees_that_a_chat_has_audio(toy):
    asks = "{% for part in messages[0].content if part.type == 'audio' %}Speak first.{% endfor %}"
    plain, asking = (chat_with(toy, "gemma4_v10", start + real_template("gemma4_v10")) for start in ("", asks))
    typed, heard = conversation([ASKED]), conversation([ASKED])
    heard.messages[0]["content"].append(spoken("ab"))
    assert asking.prompt(typed) == plain.prompt(typed)
    for text_view in (False, True):
        expected = plain.tokenizer.encode("Speak first.") + plain.prompt(heard, text_view=text_view)
        assert asking.prompt(heard, text_view=text_view) == expected
    assert "user\nWeather?ab<turn|>" in plain.tokenizer.decode(plain.prompt(heard, text_view=True))


def test_named_templates_are_chosen_by_whether_there_are_tools(toy, tmp_path):
    tool_use = real_template("qwen2_5")
    named = [{"name": "tool_use", "template": tool_use}, {"name": "default", "template": CHATML}]
    chat_with(toy, "qwen", CHATML, {TOOL_TEMPLATE: tool_use}).tokenizer.save(tmp_path)
    toy.tokenizer = read_tokenizer(tmp_path)
    for chat in (chat_with(toy, "qwen", named), Chat(toy)):
        for messages, tools, template in ((DIALOGUE, TOOLS, tool_use), (DIALOGUE[-2:], [], CHATML)):
            whole = conversation(messages, tools)
            assert chat.turns(whole) == chat_with(toy, "qwen", template).turns(whole)


def test_a_template_gets_the_date_and_a_damaged_one_is_refused(toy):
    chat = chat_with(toy, "qwen", "{{ strftime_now('%Y') }}")
    assert chat.tokenizer.decode(chat.prompt(conversation([ASKED]))) == str(datetime.now().year)
    with pytest.raises(InputError, match="template is damaged at line 2"):
        chat_with(toy, "qwen", "\n{% if %}")


def test_a_template_whose_calls_we_cannot_read_gets_the_compact_syntax(toy):
    chat = chat_with(toy, "qwen3_coder")  # writes XML inside <tool_call>
    assert read(chat, chat.turns(conversation(DIALOGUE, TOOLS), pack_tokens=10_000)[0]).calls == [CALL]


@pytest.mark.parametrize(("pack_tokens", "cause"), [(0, "the model's context"), (2000, "pack_tokens")])
def test_a_chat_that_is_too_long_is_refused_before_most_of_it_is_rendered(toy, monkeypatch, pack_tokens, cause):
    chat, rendered = Chat(toy), []
    render = chat.render
    monkeypatch.setattr(
        chat, "render", lambda messages, *a, **k: rendered.extend(messages) or render(messages, *a, **k)
    )
    with pytest.raises(InputError, match=f"more than {cause}"):
        chat.turns(conversation([ASKED, says("It rains.")] * 5000), pack_tokens=pack_tokens)
    assert len(rendered) < 2000


def test_both_forms_of_a_sentencepiece_file_add_no_space():
    spec = json.loads(vocabulary("mistral"))
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    steps = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}
    for form in (spec, spec | {"pre_tokenizer": None, "normalizer": steps}):
        tokens = Tokenizer({"tokenizer.json": json.dumps(form)}).encode("It rains.")
        assert tokenizers.Tokenizer.from_str(vocabulary("mistral")).id_to_token(tokens[0])[0] == "I"


def test_smollm2s_own_tokenizer_gives_the_prompt_of_transformers(smol):
    messages = [{"role": "user", "content": " Héllo <b>\n\nis 1 < 23"}, *DIALOGUE[4:6]]
    theirs = transformers.AutoTokenizer.from_pretrained(SMALL_DECODER)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert smol.prompt(conversation(messages)) == expected


def test_each_turn_is_the_inference_prompt_and_then_only_the_reply(chat):
    turns = chat.turns(conversation(DIALOGUE, TOOLS))
    for turn, i in zip(turns, [2, 4, 6], strict=True):
        assert turn.tokens == chat.prompt(conversation(DIALOGUE[:i], TOOLS)) + turn.targets
        assert turn.targets[-1] in chat.tokenizer.stops
    replies = [read(chat, turn) for turn in turns]
    assert [(r.content, r.calls) for r in replies] == [("", [CALL]), ("It rains.", []), ("Bye.", [])]
    assert all(word in chat.tokenizer.decode(turns[1].tokens) for word in ("Look it up.", "Be brief.", "more rain"))


def test_a_reply_that_was_cut_short_teaches_no_stop(chat):
    whole, cut = (
        chat.turns(conversation([*DIALOGUE[:-1], DIALOGUE[-1] | {"finish_reason": reason}], TOOLS))[-1]
        for reason in ("stop", "length")
    )
    assert cut.targets == whole.targets[:-1]
    assert [chat.read(turn.targets, has_tools=True).cut for turn in (whole, cut)] == [False, True]


@pytest.mark.parametrize("thinking", [False, True])
def test_a_forced_call_is_read_as_a_call_even_if_the_prompt_opened_a_thought(chat, thinking):
    written = chat.decode(chat.turns(conversation(DIALOGUE, TOOLS))[0].targets)
    rest = chat.encode(written.partition(CALL["name"])[2], []).tokens
    prompt = chat.prompt(conversation(DIALOGUE[:4], TOOLS), thinking)
    reply = chat.read(chat.call_prefix(prompt, TOOLS) + rest, has_tools=True, prompt=prompt)
    assert (reply.content, reply.thinking, reply.calls) == ("", "", [CALL])


def test_a_thought_that_was_cut_short_teaches_no_closing(chat):
    [turn] = chat.turns(conversation([ASKED, says("<think>One and", finish_reason="length")]))
    assert chat.tokenizer.decode(turn.tokens).endswith(chat.syntax.think + "\nOne and")


def test_thoughts_are_learnt_but_never_said(chat):
    answer = {"role": "assistant", "content": "Two.", "reasoning_content": "One and one."}
    [turn] = chat.turns(conversation([DIALOGUE[1], answer]))
    assert turn.tokens == chat.prompt(conversation([DIALOGUE[1]]), thinking=True) + turn.targets
    reply = read(chat, turn)
    assert (reply.thinking, reply.content) == ("One and one.", "Two.")


def test_a_streamed_reply_only_grows_and_never_shows_a_thought_or_a_call(chat):
    answer = says("1 < 2 {é}", reasoning_content="Hm.", tool_calls=[CALL])
    for turn in chat.turns(conversation([ASKED, answer, DIALOGUE[3], answer], TOOLS)):
        said = [read(chat, turn, n).content for n in range(len(turn.targets) + 1)]
        assert all(later.startswith(earlier) for earlier, later in zip(said, said[1:]))
        assert said[-1] == "1 < 2 {é}"


def test_both_views_supervise_the_same_tokens_with_clips_in_any_turn(chat):
    mixed = conversation(DIALOGUE, TOOLS)
    for message in mixed.messages:
        message["content"] = [spoken("abc"), *message["content"], spoken("de")]
    heard, read = chat.turns(mixed), chat.turns(mixed, text_view=True)
    assert [turn.targets for turn in heard] == [turn.targets for turn in read]
    shown = len(DIALOGUE) - (chat.syntax is LLAMA)  # whose history keeps only the call of a message that calls
    assert sum(isinstance(token, Slot) for token in heard[-1].tokens) == 5 * shown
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
