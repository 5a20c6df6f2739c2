"""Does the speech still say what was written? The checks of Apriel Voice, 5.3, after the one in spans.py.

    written -> spoken form    `check_spoken_form`: every word and number is read out, in order, and nothing else is
    spoken form -> sound      `check_transcript`: a recogniser hears those words
    the turn as a whole       `judge_turn`: an LLM finds that its meaning has not changed

Each raises InputError with the reason. Shapes: T tokens, V vocabulary, S frames, C encoder width.
"""

import functools
import json
import unicodedata
from typing import Any

import jiwer
import numpy as np
import regex as re  # whose \w, unlike re's, holds combining marks such as the vowel signs of Hindi
import torch
import torch.nn.functional as F
from num2words import num2words
from torch import Tensor
from whisper_normalizer.english import EnglishTextNormalizer

from support.formats import audio, endpoint
from support.formats.config import InputError
from support.layers.hardware import native_dtype
from support.synthesis import spoken

WHISPER = "openai/whisper-base"
EXPANSIONS = spoken.UNITS | spoken.ABBREVIATIONS | spoken.SYMBOLS
SHORT_FORM = rf"(?<![^\W\d]){spoken.one_of(EXPANSIONS)}(?![^\W\d])"  # with no letter beside it
TOKENS = re.compile(SHORT_FORM + r"|\d+(?:,\d{3}(?!\d))*|[^\W\d]+|\S")
# Other ways to read a written token, lower-cased and without its full stops. "" is to leave it unsaid.
ALSO_READ = {
    "": ["point"], "-": ["minus", "to"], "−": ["minus"], "–": ["to"], "/": ["over"], "#": ["number"], "no": ["number"],
    "st": ["", "saint"], "nd": [""], "rd": [""], "th": [""], "s": ["", "second"], "a": ["am"], "p": ["pm"],
    "sept": ["september"], "dr": ["drive"],
    "2": ["half"], "4": ["quarter"], "m": ["million", ""], "k": ["thousand"], "b": ["billion"], "bn": ["billion"],
} | {month[:3].lower(): [month] for month in spoken.MONTHS}  # fmt: skip
SINGULAR = {plural: singular for singular, plural in spoken.PLURALS.items()}


def stems(text: str) -> list[str]:
    """Words without case, punctuation, plural endings, or the "and" and "of" that come and go around numbers."""
    words = [SINGULAR.get(word, word) for word in re.findall(r"\w+", text.lower())]
    words = [re.sub("ies$", "y", word).removesuffix("s") for word in words]
    return [word for word in words if word not in ("", "and", "of")]


def readings(token: str) -> list[str]:
    ways = [EXPANSIONS.get(token, token), token, *ALSO_READ.get(token.lower().replace(".", ""), [])]
    if (figures := token.replace(",", "")).isdecimal():
        ways += [spoken.digits(figures), spoken.digits(figures).replace("zero", "oh")]
        if len(figures) <= 15:
            value = int(figures)
            ways += [num2words(value, to=form) for form in ("cardinal", "ordinal", "year")]
            ways += ["", "o'clock", "hundred"] if value == 0 else spoken.MONTHS[value - 1 : value]
    return ways


def check_spoken_form(written: str, said: str) -> None:
    """Walk both texts, keeping every place in `said` that some reading of the written tokens so far leads to."""
    words = stems(said)
    currencies = {name for sign in written for name in spoken.CURRENCIES.get(sign, ())}
    if currencies and not currencies & set(words):
        raise InputError(f"{said!r} leaves out the currency of {written!r}")
    words = [word for word in words if word not in currencies]  # "$" is written first, said last
    places = {0}
    year_last = re.sub(r"\b(\d{4})-(0\d|1[0-2])-([0-3]\d)\b", r"\2 \3 \1", written)  # as it is said
    for match in TOKENS.finditer(year_last):
        ways = [[w for w in stems(way) if w not in currencies] for way in readings(match[0])]
        places = {i + len(way) for i in places for way in ways if words[i : i + len(way)] == way}
        if not places:
            raise InputError(f"{said!r} does not say {match[0]!r} where {written!r} has it")
    if len(words) not in places:
        raise InputError(f"{said!r} says more than {written!r}")


def check_transcript(said: str, heard: str, tolerance: float, language: str = "en") -> None:
    """Count wrong letters, not words: "a lot" for "allot" is a near miss. A recogniser may write numbers either way."""
    errors = []
    for normalise in (spoken.spell, digit_by_digit) if language == "en" else [str]:
        texts = (unicodedata.normalize("NFKC", normalise(text)) for text in (said, heard))
        wanted, found = (re.sub(r"\W", "", text.casefold()) for text in texts)
        errors.append(jiwer.cer(wanted, found) if wanted else 1.0)
    if min(errors) > tolerance:
        raise InputError(f"{said!r} was heard as {heard!r}")


english_normaliser = functools.cache(functools.partial(EnglishTextNormalizer, compat="whisper"))


def digit_by_digit(text: str) -> str:
    """Both "nine oh five" and "905" come out as "nine zero five", so that a wrong digit counts as a wrong word."""
    return re.sub(r"\d", lambda digit: spoken.digits(digit[0]), english_normaliser()(text))


def judge_turn(written: str, heard: str, llm: str) -> None:
    task = (
        "Parts of a written message were spoken aloud and transcribed. Does the transcribed version ask for the same "
        "thing, with the same names and numbers? Reply yes, or no and the reason."
    )
    versions = json.dumps({"written": written, "transcribed": heard}, ensure_ascii=False)
    messages = [{"role": "system", "content": task}, {"role": "user", "content": versions}]
    verdict = endpoint.ask(llm, messages)
    if not re.match(r"\W*yes\b", verdict, re.IGNORECASE):
        raise InputError(f"{heard!r} is not {written!r}, said the judge: {verdict[:200]!r}")


@functools.cache
def load_whisper(name: str) -> tuple[Any, Any, Tensor]:
    """The model, its tokenizer, and a (V,) mask of the tokens that are part of a word."""
    from transformers import AutoTokenizer, WhisperForConditionalGeneration, logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()
    dtype = native_dtype(torch.device("cpu"))
    model = WhisperForConditionalGeneration.from_pretrained(name, dtype=dtype, use_safetensors=True)
    tokenizer = AutoTokenizer.from_pretrained(name)
    texts = tokenizer.batch_decode([[token] for token in range(model.config.vocab_size)])
    is_word = [bool(re.fullmatch(r" ?'?(?:[^\W\d]|\ufffd)+", text)) for text in texts]
    return model, tokenizer, torch.tensor(is_word)


@torch.inference_mode()
def whisper(waveform: np.ndarray, script: str, name: str = WHISPER, language: str = "en") -> str:
    """What Whisper hears in a clip of up to 30 s that is meant to say `script`.

    Ours: Whisper follows the script like a proofreader, in one pass, and goes on by itself only from where it loses
    its place. Left to itself it takes a pass for each token, and gets a fifth of the letters of espeak's speech wrong.
    """
    from transformers import GenerationMixin
    from transformers.modeling_outputs import BaseModelOutput

    model, tokenizer, is_word = load_whisper(name)
    is_multilingual = getattr(model.generation_config, "is_multilingual", False)
    tags = "startoftranscript", *[language, "transcribe"] * is_multilingual, "notimestamps"
    prompt = tokenizer.convert_tokens_to_ids([f"<|{tag}|>" for tag in tags])
    if tokenizer.unk_token_id in prompt:
        raise InputError(f"{name} has no language {language!r}; give a code such as en or de")
    tokens = tokenizer.encode(f" {script.strip()}", add_special_tokens=False, split_special_tokens=True)
    if (longest := len(prompt + tokens) + 8) > model.config.max_target_positions:
        raise InputError("too many tokens for the recogniser; lower --max-seconds")
    encoded = BaseModelOutput(encode(model.model.encoder, waveform)[None])
    padded = F.pad(torch.tensor([prompt + tokens]), (0, -longest % 8))  # few shapes to compile
    logits = model(encoder_outputs=encoded, decoder_input_ids=padded, use_cache=False).logits
    log_p = logits[0, len(prompt) - 1 : len(prompt + tokens)].float().log_softmax(-1)
    stops = tokenizer.convert_tokens_to_ids([".", "?", "!"])
    heard, is_lost = proofread(log_p, torch.tensor(tokens), is_word, stops, tokenizer.eos_token_id)
    if is_lost:  # Whisper's own `generate` cannot continue from given tokens
        start = {"encoder_outputs": encoded, "decoder_input_ids": torch.tensor([prompt + heard])}
        [heard] = GenerationMixin.generate(model, **start, max_length=longest, begin_suppress_tokens=[])
    return tokenizer.decode(heard, skip_special_tokens=True).strip()


def encode(encoder: Any, waveform: np.ndarray) -> Tensor:
    """(N,) -> (S, C). The encoder's own `forward` insists on 30 s, when two seconds of padding do as well."""
    # Round up to whole seconds, since oneDNN compiles a kernel for each shape.
    padding = 2 * audio.RATE + -len(waveform) % audio.RATE
    samples = F.pad(torch.from_numpy(waveform), (0, padding))[: 30 * audio.RATE]
    mel = audio.log_mel(samples, encoder.config.num_mel_bins).T[None].to(encoder.dtype)
    frames = F.gelu(encoder.conv2(F.gelu(encoder.conv1(mel)))).mT
    frames = frames + encoder.embed_positions.weight[: frames.shape[1]]
    for layer in encoder.layers:
        frames = layer(frames, None)
    return encoder.layer_norm(frames)[0]


def proofread(log_p: Tensor, tokens: Tensor, is_word: Tensor, stops: list[int], end: int) -> tuple[list[int], bool]:
    """Correct the script's (T,) tokens by the (T + 1, V) predictions, and say if the sound strays from them.

    The bounds, in nats, lie between what whisper-base gives to good espeak speech and to speech with planted faults.
    """
    [at] = torch.where(is_word[tokens])  # punctuation cannot be heard
    written, rival = log_p[at, tokens[at]], log_p.where(is_word, -torch.inf)[at].max(1)
    if not written.mean() > -2.2:  # the script as a whole is unlikely: this is some other speech
        return [], True
    is_wrong = rival.values - written > 6  # another word is far likelier
    corrected = tokens.index_put((at,), rival.indices.where(is_wrong, tokens[at])).tolist()
    log_p_end, log_p_stop = log_p[at, end], log_p[at][:, stops].logsumexp(1)
    ends_early = (log_p_end - written > 2.5) | (log_p_stop - written > 3.5)
    if ends_early.any():
        return corrected[: at[ends_early][0]], True
    return corrected, bool(log_p[-1, end] < -1.2)  # no end where the script ends: the sound goes on
