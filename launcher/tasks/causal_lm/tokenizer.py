"""A checkpoint's tokenizer and chat template, or a new byte-level one."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
import numpy as np
import tokenizers

from launcher.config.json_files import read_json_object
from launcher.errors import InputError
from launcher.wording import first_line

TOKENIZER, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"

# Of a tokenizer that is learned here.
END, TURN, END_OF_TURN = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
OWN_TEMPLATE = (
    "{% for each in messages %}<|im_start|>{{ each.role }}\n{{ each.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MIN_LEARNED_SIZE = 256 + 3
# Transformers cuts a Qwen2 model's text into such words, whatever its tokenizer.json says.
QWEN2_WORD = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)

Message = dict[str, Any]
FIRST_PRIVATE_CHARACTER = 0xE000


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class Tokenizer:
    """Turns documents into ids. An id that is not to be predicted is stored as `~id`."""

    def __init__(self, file: Path, config_file: Path | None, template_file: Path | None) -> None:
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises no narrower class
            raise InputError(
                f"task.tokenizer_file={file}: is no tokenizer.json ({first_line(error)}); name one"
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        named = {TOKENIZER: file, CONFIG: config_file, TEMPLATE: template_file}
        found = {name: given or file.with_name(name) for name, given in named.items()}
        self.files = {name: each for name, each in found.items() if each.is_file()}
        config = read_json_object(self.files[CONFIG]) if CONFIG in self.files else {}
        self._special = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        if (end := self.id_of("eos_token")) is None:
            raise InputError(
                f"task.tokenizer_config_file: no eos_token of {file} is named, and documents need "
                'one to end with; name a JSON file such as {"eos_token": "</s>"}'
            )
        self.end, self.size = end, max(self._tokenizer.get_vocab().values()) + 1
        added = self._tokenizer.get_added_tokens_decoder().items()
        self.special_ids = {number for number, token in added if token.special} | {end}
        self._template_text = self._find_template(config)
        self._template: jinja2.Template | None = None

    def _find_template(self, config: dict[str, Any]) -> str | None:
        if TEMPLATE in self.files:
            return self.files[TEMPLATE].read_text(encoding="utf-8-sig")
        if isinstance(found := config.get("chat_template"), list):
            return next((x["template"] for x in found if x.get("name") == "default"), None)
        return found

    def id_of(self, role: str) -> int | None:
        return self._tokenizer.token_to_id(self._special[role]) if role in self._special else None

    def end_of_reply(self) -> int | None:
        """The special token with which the chat template ends a reply, if it has one."""
        turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        try:
            ids = self.encode_conversation(turns, {})
        except InputError:
            return None
        return next((x for x in ids[ids >= 0][-1:].tolist() if x in self.special_ids), None)

    def decode(self, ids: Sequence[int]) -> str:
        return self._tokenizer.decode(list(ids), skip_special_tokens=False)

    def encode_texts(self, texts: Sequence[str], are_whole: Sequence[bool]) -> list[np.ndarray]:
        """With the marks that the tokenizer adds itself. A whole text gets its end mark too."""
        encoded = (each.ids for each in self._tokenizer.encode_batch_fast(texts))
        return [
            np.array(ids + [self.end] * (is_whole and ids[-1:] != [self.end]), np.int32)
            for ids, is_whole in zip(encoded, are_whole, strict=True)
        ]

    def encode_prompt(self, text: str, as_chat: bool) -> list[int]:
        if as_chat:
            text = self._render([{"role": "user", "content": text}], {}, is_prompt=True)
        ids = self._tokenizer.encode(text, add_special_tokens=not as_chat).ids
        return ids[:-1] if not as_chat and ids[1:] and ids[-1] == self.end else ids

    def encode_conversation(self, messages: list[Message], extras: dict[str, Any]) -> np.ndarray:
        """Only the assistant's replies are to be predicted, each with the token that ends it."""
        text = self._render(messages, extras)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids, offsets = np.array(encoding.ids, np.int32), np.array(encoding.offsets)
        is_reply = np.zeros(len(ids), bool)
        # It stands in for a message's content, to find its place in the text.
        mark = next(x for x in map(chr, itertools.count(FIRST_PRIVATE_CHARACTER)) if x not in text)
        self._refuse_what_is_left_out(messages, extras, text, mark)
        for index in (n for n, each in enumerate(messages) if is_learned(each)):
            stand_in = {"role": "assistant", "content": mark}
            other = self._render([*messages[:index], stand_in, *messages[index + 1 :]], extras)
            before, found, after = other.partition(mark)
            if not (found and text.startswith(before) and text.endswith(after)):
                raise InputError(
                    f"the chat template does not keep message {index + 1} in one piece"
                )
            start, stop = len(before), len(text) - len(after)
            first = int(np.argmax(np.append(offsets[:, 1] > start, True)))
            last = int(np.argmax(np.append(offsets[:, 0] >= stop, True)))
            # A space may stand between the reply and its end mark.
            ends = [n for n in range(last, min(last + 2, len(ids))) if ids[n] in self.special_ids]
            is_reply[first : ends[0] + 1 if ends else last] = True
        return np.where(is_reply, ids, ~ids)

    def _refuse_what_is_left_out(
        self, messages: list[Message], extras: dict[str, Any], text: str, mark: str
    ) -> None:
        """Many templates pass over tool calls, and roles that they do not know, without a word."""
        for index, each in enumerate(messages):
            if each.get("tool_calls"):
                what, changed = "the tool_calls", {x: each[x] for x in each if x != "tool_calls"}
            elif each["role"] not in ("user", "assistant"):
                what, changed = f"the role {each['role']}", each | {"content": mark}
            else:
                continue
            if self._render([*messages[:index], changed, *messages[index + 1 :]], extras) == text:
                raise InputError(
                    f"the chat template leaves out {what} of message {index + 1}; name another "
                    "in task.chat_template_file, or rewrite the message"
                )

    def _render(
        self, messages: list[Message], extras: dict[str, Any], is_prompt: bool = False
    ) -> str:
        if self._template_text is None:
            raise InputError(
                "the tokenizer has no chat template; name one in task.chat_template_file"
            )
        try:
            self._template = self._template or _compile(self._template_text)
            values = self._special | extras | {"add_generation_prompt": is_prompt}
            return self._template.render(messages=messages, **values)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"the chat template refuses it ({first_line(error)})") from None


def _compile(template: str) -> jinja2.Template:
    """As Transformers does, but with no clock, so that the tokens do not change from day to day."""

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.filters["tojson"] = to_json
    # Transformers' own tag marks the replies, which are found here without it.
    plain = re.sub(
        r"(\{%-?\s*)(end)?generation(\s*-?%\})",
        lambda tag: f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}",
        template,
    )
    return sandbox.from_string(plain, {"raise_exception": raise_exception})


def learn_tokenizer(texts: Iterable[str], size: int, folder: Path, is_qwen2: bool) -> None:
    """Write the files of a byte-level BPE tokenizer, with at most so many tokens."""
    if size < MIN_LEARNED_SIZE:
        raise InputError(
            f"task.model.vocab_size={size}: a new tokenizer needs a token for every byte; use "
            f"{MIN_LEARNED_SIZE} or more"
        )
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    if is_qwen2:
        tokenizer.normalizer = tokenizers.normalizers.NFC()
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(
            [
                tokenizers.pre_tokenizers.Split(tokenizers.Regex(QWEN2_WORD), "isolated"),
                tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
            ]
        )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END, TURN, END_OF_TURN],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.save(str(folder / TOKENIZER))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": END,
        "pad_token": END,
        "chat_template": OWN_TEMPLATE,
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2))
