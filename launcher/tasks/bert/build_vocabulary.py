"""Building a WordPiece vocabulary that comes out the same every time.

The trainer in `tokenizers` breaks ties at random, so two launches would train different models.
This one merges the most frequent pair of pieces, and breaks ties by spelling.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from launcher.tasks.bert.vocabulary import Tokenization, Vocabulary

# The rarest words are forgotten beyond this, which bounds the memory on any corpus.
MAX_WORDS = 200_000

Pair = tuple[str, str]


def build_vocabulary(texts: Iterable[str], size: int, tokenization: Tokenization) -> Vocabulary:
    """A vocabulary of at most `size` tokens. A small text may yield fewer."""
    special, prefix = tokenization.special_tokens, tokenization.settings.subword_prefix
    size -= len(tokenization.settings.added_tokens)
    word_counts = _count_words(texts, tokenization)
    words = [[word[0], *(prefix + letter for letter in word[1:])] for word in word_counts]
    counts = list(word_counts.values())

    letters: Counter[str] = Counter()
    for pieces, count in zip(words, counts, strict=True):
        for piece in pieces:
            letters[piece] += count
    tokens = dict.fromkeys([*special, *_commonest(letters, size - len(special))])

    merges = _merges(words, counts, prefix)
    while len(tokens) < size and (token := next(merges, None)):
        tokens[token] = None
    return Vocabulary(list(tokens), tokenization)


def _commonest(counts: Counter[str], limit: int) -> dict[str, int]:
    return dict(heapq.nsmallest(limit, counts.items(), key=lambda item: (-item[1], item[0])))


def _count_words(texts: Iterable[str], tokenization: Tokenization) -> dict[str, int]:
    tokenizer = tokenization.tokenizer({}, tokenization.may_keep_vowel_signs)
    longest = tokenization.settings.max_word_length  # WordPiece reads a longer word as [UNK]
    words: Counter[str] = Counter()
    for chunks in _count_chunks(texts):
        for chunk, count in chunks.items():
            normal = tokenizer.normalizer.normalize_str(chunk)
            for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normal):
                if len(word) <= longest:
                    words[word] += count
            if len(words) > 2 * MAX_WORDS:
                words = Counter(_commonest(words, MAX_WORDS))
    return _commonest(words, MAX_WORDS)


def _count_chunks(texts: Iterable[str]) -> Iterator[Counter[str]]:
    """Counts of the runs between spaces, so that each is normalised once per count."""
    chunks: Counter[str] = Counter()
    for text in texts:
        chunks.update(text.split())
        if len(chunks) > MAX_WORDS:
            yield chunks
            chunks = Counter()
    yield chunks


def _merges(words: list[list[str]], counts: list[int], prefix: str) -> Iterator[str]:
    frequency: Counter[Pair] = Counter()
    words_with: defaultdict[Pair, set[int]] = defaultdict(set)

    def tally(index: int, sign: int) -> Iterable[Pair]:
        pairs = list(itertools.pairwise(words[index]))
        for pair in pairs:
            frequency[pair] += sign * counts[index]
            words_with[pair].add(index)
        return pairs

    for index in range(len(words)):
        tally(index, +1)
    # An entry goes stale when its pair's frequency changes; a fresh one is pushed then.
    queue = [(-count, pair) for pair, count in frequency.items()]
    heapq.heapify(queue)

    while queue:
        negative_count, pair = heapq.heappop(queue)
        if -negative_count != frequency[pair] or frequency[pair] < 2:
            continue
        token = pair[0] + pair[1].removeprefix(prefix)
        changed: set[Pair] = set()
        for index in list(words_with[pair]):
            changed.update(tally(index, -1))
            words[index] = _merged(words[index], pair, token)
            changed.update(tally(index, +1))
        del words_with[pair]
        for other in changed:
            if frequency[other] >= 2:
                heapq.heappush(queue, (-frequency[other], other))
        yield token


def _merged(pieces: list[str], pair: Pair, token: str) -> list[str]:
    merged: list[str] = []
    for piece in pieces:
        if merged and (merged[-1], piece) == pair:
            merged[-1] = token
        else:
            merged.append(piece)
    return merged
