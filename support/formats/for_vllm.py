"""The config and the audio processor that vLLM looks for in a model's folder. Each save gets a copy of this file.

vLLM has the encoder and the projector, but leaves it to the folder to turn a clip into a spectrogram and a count of
tokens. So a model is served with the trimming, padding and rounding that it was trained with. The copy must stand
alone, which is why it repeats `trim` and `pad` of audio.py. nanovoice itself never runs it.

Shapes: B chunks of up to 30 s, M mel bands, F spectrogram columns.
"""

import math
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, BatchFeature, PreTrainedConfig, ProcessorMixin

RATE, WINDOW = 16_000, 400


class SpeechConfig(PreTrainedConfig):
    """config.json, as vLLM's UltravoxModel reads it. That is the same network as its AprielVoiceModel."""

    model_type = "aprielvoice"
    has_no_defaults_at_init = True

    def __init__(self, audio_config: dict, text_config: dict, **settings: Any) -> None:
        self.audio_config = AutoConfig.for_model(**{"model_type": "whisper"} | audio_config)
        self.wrapped_model_config = AutoConfig.for_model(**text_config)
        self.audio_model_id = self.text_model_id = None  # the folder holds every part
        super().__init__(**settings)

    @property
    def text_config(self) -> PreTrainedConfig:
        return self.wrapped_model_config.get_text_config()


def trim(waveform: np.ndarray) -> np.ndarray:
    margin = RATE // 10
    if not waveform.any():
        return np.zeros(2 * margin, np.float32)
    padded = np.pad(waveform / np.abs(waveform).max(), margin + WINDOW)
    total = np.cumsum(np.square(padded, dtype=np.float64))
    energy = total[WINDOW:] - total[:-WINDOW]
    loud = np.flatnonzero(energy > energy.max() * 1e-4)
    return 0.5 * padded[loud[0] - margin + WINDOW // 2 : loud[-1] + margin + WINDOW // 2]


class SpeechProcessor(ProcessorMixin):
    def __init__(
        self,
        feature_extractor: Any,
        tokenizer: Any,
        trim_silence: bool = False,
        pad_short_clips: bool = True,
        stack_factor: int = 8,
        audio_context_size: int = 3000,  # columns in a chunk
    ) -> None:
        super().__init__(feature_extractor, tokenizer)
        self.trim_silence = trim_silence
        self.pad_short_clips = pad_short_clips
        self.stack_factor = stack_factor
        self.audio_context_size = audio_context_size

    @property
    def audio_processor(self) -> Any:
        return self.feature_extractor

    def chunks(self, waveform: np.ndarray) -> tuple[torch.Tensor, ...]:
        """A clip -> one (F, M) for each 30 s of it."""
        waveform = np.asarray(waveform, np.float32)
        waveform = trim(waveform) if self.trim_silence else waveform
        before = 3 * RATE if self.pad_short_clips and len(waveform) < 2 * RATE else 0
        waveform = np.pad(waveform, (before, max(0, WINDOW - len(waveform))))
        mel = self.feature_extractor(waveform, sampling_rate=RATE, padding="longest", truncation=False)
        return torch.as_tensor(mel["input_features"][0]).T.split(self.audio_context_size)

    def __call__(self, text: str | None = None, audios: Any = (), **unused: Any) -> BatchFeature:  # type: ignore[override]
        """vLLM itself repeats each <|audio|> of the text, once for each of its clip's tokens."""
        output = {}
        if text is not None:
            output["input_ids"] = self.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        if clips := [self.chunks(waveform) for waveform in audios]:
            chunks = [chunk for clip in clips for chunk in clip]
            output["audio_values"] = torch.nn.utils.rnn.pad_sequence(chunks, batch_first=True).mT  # (B, M, F)
            output["audio_lens"] = torch.tensor([len(chunk) for chunk in chunks])
            # Two columns make a frame, and `stack_factor` frames a token.
            output["audio_token_len"] = torch.tensor([math.ceil(len(x) / (2 * self.stack_factor)) for x in chunks])
            output["audio_num_chunks"] = torch.tensor([len(clip) for clip in clips])
        return BatchFeature(output)
