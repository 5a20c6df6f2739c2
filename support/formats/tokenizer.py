"""Text <-> token ids, with control tokens kept apart from text.

`encode` never produces a control token, whatever the text holds. Only chat.py, which knows what came from
the template and what from a user, looks them up in `controls`. A pretrained checkpoint brings its own
tokenizer.json; a model trained from scratch gets a tiktoken vocabulary of bytes.
"""

import base64
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tiktoken
import tokenizers

from support.formats.config import InputError, located

AUDIO = "<|audio|>"
WORD = re.compile(r"[^\W\d_]+")
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
FILES = [
    "tokenizer.json",
    "tokenizer.tiktoken",
    "tokenizer_config.json",
    "chat_template.jinja",
    TOOL_TEMPLATE,
    "generation_config.json",
]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class Tokenizer:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]

    def __init__(self, files: dict[str, str]) -> None:
        """`files` holds the text of the checkpoint's tokenizer files, by name."""
        self.files = dict(files)
        settings = self.parse("tokenizer_config.json", json.loads)
        if "tokenizer.json" in files:
            self.use_tokenizers(self.parse("tokenizer.json", tokenizers.Tokenizer.from_str))
        else:
            self.use_tiktoken(self.parse("tokenizer.tiktoken", read_ranks), settings.get("control_tokens", []))
        templates = settings.get("chat_template") or ""  # one template, or several by name
        if isinstance(templates, str):
            templates = {"default": templates}
        elif isinstance(templates, list):
            templates = {entry["name"]: entry["template"] for entry in templates}
        self.template: str = files.get("chat_template.jinja") or templates.get("default", "")
        self.tool_template: str = files.get(TOOL_TEMPLATE) or templates.get("tool_use", "")  # for chats with tools
        self.named = {  # bos_token, eos_token and so on, which templates refer to
            key: value["content"] if isinstance(value, dict) else value
            for key, value in settings.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        eos = self.parse("generation_config.json", json.loads).get("eos_token_id")
        stops = [*(eos if isinstance(eos, list) else [eos]), self.controls.get(self.named.get("eos_token", ""))]
        self.stops = {token for token in stops if token is not None}

    def parse(self, name: str, parser: Callable[[str], Any]) -> Any:
        text = self.files.get(name, "{}")
        try:
            return parser(text)
        except Exception as error:
            if type(error) is Exception or isinstance(error, ValueError):  # tokenizers raises a bare Exception
                raise InputError(f"{name} is damaged ({error})") from None
            raise

    def use_tokenizers(self, whole: tokenizers.Tokenizer) -> None:
        whole.no_truncation()
        whole.no_padding()
        whole.add_special_tokens([AUDIO])  # the released layout names a placeholder, though it is never embedded
        self.files["tokenizer.json"] = whole.to_str()
        spec = json.loads(self.files["tokenizer.json"])
        # Qwen does not mark <tool_call> and <think> as special, yet they steer the model just as much.
        added = spec["added_tokens"]
        self.controls = {t["content"]: t["id"] for t in added if t["special"] or re.fullmatch("<.+>", t["content"])}
        spec["added_tokens"] = [token for token in added if token["content"] not in self.controls]
        plain = tokenizers.Tokenizer.from_str(json.dumps(spec))
        # SentencePiece (Mistral) starts a text with a space. What we encode is never the start, but a piece of a chat.
        if isinstance(plain.pre_tokenizer, tokenizers.pre_tokenizers.Metaspace):
            plain.pre_tokenizer.prepend_scheme = "never"
        elif '"Prepend"' in json.dumps(spec["normalizer"]):  # older files do it here
            plain.normalizer = tokenizers.normalizers.Replace(" ", "▁")
        self.encode = lambda text: plain.encode(text, add_special_tokens=False).ids
        self.decode = lambda tokens: whole.decode(tokens, skip_special_tokens=False)

    def use_tiktoken(self, ranks: dict[bytes, int], controls: list[str]) -> None:
        self.controls = {name: len(ranks) + i for i, name in enumerate(controls)}
        words = r" ?\p{L}+| ?\p{N}| ?[^\s\p{L}\p{N}]+|\s+"
        encoding = tiktoken.Encoding("local", pat_str=words, mergeable_ranks=ranks, special_tokens=self.controls)
        self.encode = encoding.encode_ordinary
        # A vocabulary may be padded beyond the tokenizer's, and an untrained model picks those ids too.
        self.decode = lambda tokens: encoding.decode([token for token in tokens if token < encoding.n_vocab])

    def save(self, folder: Path) -> None:
        for name, text in self.files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")


def read_ranks(text: str) -> dict[bytes, int]:
    return {base64.b64decode(piece): int(rank) for piece, rank in map(str.split, text.splitlines())}


def read_tokenizer(folder: Path) -> Tokenizer:
    files = {name: (folder / name).read_text(encoding="utf-8-sig") for name in FILES if (folder / name).exists()}
    if not files.keys() & {"tokenizer.json", "tokenizer.tiktoken"}:
        raise InputError(f"{folder} has no tokenizer.json")
    with located(str(folder)):
        return Tokenizer(files)


def byte_tokenizer(words: str = "") -> Tokenizer:
    """Every byte, three controls, and a token for each of `words` with the space before it."""
    pieces = dict.fromkeys(
        [*(bytes([byte]) for byte in range(256)), *(f" {word}".encode() for word in WORD.findall(words))]
    )
    ranks = "".join(f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    settings = {
        "control_tokens": ["<|im_start|>", "<|im_end|>", AUDIO],
        "eos_token": "<|im_end|>",
        "chat_template": CHATML,
    }
    return Tokenizer({"tokenizer.tiktoken": ranks, "tokenizer_config.json": json.dumps(settings)})
