"""This module tokenizes the inputs of an embedder or a reranker, and enforces their context."""

import copy
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from worker.errors import ContextLengthError, RequestError, summarize_error
from worker.loading.pooling_recipe import PoolerConfig
from worker.pooling.job import PoolingInput, PoolingJob
from worker.request_types.pooling import EmbeddingRequest, PoolingRequest, RerankRequest
from worker.tokenizer import Tokenizer

_TEXTS_PER_CALL = 64
# Tokenizing takes a hundred times a text's memory, so a longer text is first tried cut to this.
_MAX_CHARACTERS_PER_TOKEN = 64
_OPENAI_MODEL_PREFIX = "text-embedding-"
_OPENAI_ENCODING = "cl100k_base"
_SEND_TEXT = "send text, which LangChain does with check_embedding_ctx_length=False"
# Clients have several words for these two prompts. A checkpoint without prompts accepts them all.
_PROMPT_SYNONYMS = (("query", "search_query"), ("document", "search_document", "passage", "corpus"))


class PoolingInputProcessor:
    """This turns a request into a job. Any thread may use it."""

    def __init__(
        self, tokenizer: Tokenizer, recipe: PoolerConfig, max_length: int, num_dimensions: int
    ) -> None:
        self.tokenizer = tokenizer
        # This copy is told to truncate, which must not affect the other users of the tokenizer.
        self._hf_tokenizer: Any = copy.deepcopy(tokenizer.hf_tokenizer)
        self._recipe = recipe
        self._max_length = max_length
        self._num_dimensions = num_dimensions
        self._lock = threading.Lock()  # A fast tokenizer keeps its truncation as state.
        # The tokenizer puts these before and after every text, as BERT's does [CLS] and [SEP].
        self._leading_ids = tokenizer.bos_ids
        plain, wrapped = (tokenizer.encode("a", adds) for adds in (False, True))
        self._trailing_ids = wrapped[len(self._leading_ids) + len(plain) :]

    def prepare(self, request: PoolingRequest, check_cancelled: Callable[[], None]) -> PoolingJob:
        """Tokenize a request, or raise RequestError."""
        if isinstance(request, RerankRequest):
            return PoolingJob(self._rerank_inputs(request, check_cancelled))
        assert isinstance(request, EmbeddingRequest)
        if request.dimensions and request.dimensions > self._num_dimensions:
            raise RequestError(f"this model has only {self._num_dimensions}", "dimensions")
        return PoolingJob(self._embedding_inputs(request, check_cancelled), request.dimensions)

    def _embedding_inputs(
        self, request: EmbeddingRequest, check_cancelled: Callable[[], None]
    ) -> list[PoolingInput]:
        given: list[Any] = request.inputs
        if not given or not all(given):
            raise RequestError("it is empty, or has an empty item", "input")
        if not isinstance(given[0], str):
            if not (request.model or "").startswith(_OPENAI_MODEL_PREFIX):
                return [self._from_ids(request, ids, index) for index, ids in enumerate(given)]
            given = _decode_openai_ids(given)

        prompt = self._prompt(request)
        inputs = self._tokenize(
            request, "input", [prompt + text for text in given], check_cancelled
        )
        if not prompt or self._recipe.pools_prompt:
            return inputs
        with self._lock:
            num_unpooled = len(self._hf_tokenizer.encode(prompt)) - len(self._trailing_ids)
        return [each._replace(num_unpooled=num_unpooled) for each in inputs]

    def _rerank_inputs(
        self, request: RerankRequest, check_cancelled: Callable[[], None]
    ) -> list[PoolingInput]:
        if not request.query:
            raise RequestError("it is empty", "query")
        self.tokenizer.require_plausible_length([request.query], self._max_length, "query")
        prompt = self._prompt(request)
        texts = request.texts
        if request.max_tokens_per_doc:
            texts = [self._first_tokens(text, request.max_tokens_per_doc) for text in texts]
            request = request.model_copy(update={"truncate": True})
        if not (self._recipe.answer_token_ids and self._hf_tokenizer.chat_template):
            query = prompt + request.query
            return self._tokenize(request, "documents", texts, check_cancelled, query)
        inputs = []
        for index, text in enumerate(texts):
            check_cancelled()
            inputs.append(self._from_template(request, prompt, text, index))
        return inputs

    def _first_tokens(self, text: str, count: int) -> str:
        start = text[: _MAX_CHARACTERS_PER_TOKEN * self._max_length]
        ids = self.tokenizer.encode_prompt(start, False, "documents")
        return text if len(ids) <= count else self.tokenizer.decode(ids[:count], keep_special=True)

    def _prompt(self, request: PoolingRequest) -> str:
        name = request.prompt_name
        prompts = self._recipe.prompts
        if name is None:
            return self._recipe.default_prompt
        synonyms = next((group for group in _PROMPT_SYNONYMS if name in group), ())
        for candidate in (name, *synonyms):
            if prompts.get(candidate):
                return prompts[candidate]
        if synonyms or name in prompts:
            return ""
        names = ", ".join(dict.fromkeys(["query", "document", *prompts]))
        raise RequestError(f"this model has only the prompts {names}", "prompt_name")

    def _limit(self, request: PoolingRequest) -> tuple[int, bool]:
        """Return the most tokens that an input may have, and whether a longer one is cut."""
        asked = request.truncate_prompt_tokens
        if asked is None or asked == -1:
            return self._max_length, request.truncate or asked == -1
        # The special tokens of a pair are at most twice those of a text.
        if asked <= 2 * (len(self._leading_ids) + len(self._trailing_ids)):
            raise RequestError("it leaves no room for any text", "truncate_prompt_tokens")
        return min(asked, self._max_length), True

    def _too_long(self, num_tokens: int, field: str, counted_all: bool = True) -> RequestError:
        advice = '. Split it, or send "truncate": true to have it cut'
        return ContextLengthError(str(num_tokens), self._max_length, field, counted_all, advice)

    def _from_ids(self, request: PoolingRequest, ids: list[int], index: int) -> PoolingInput:
        field = f"input.{index}"
        ending = ids[len(ids) - len(self._trailing_ids) :]
        is_wrapped = (
            ids[: len(self._leading_ids)] == self._leading_ids and ending == self._trailing_ids
        )
        if not is_wrapped or not all(0 <= token < self.tokenizer.vocab_size for token in ids):
            raise RequestError(
                "these are not ids of this model's tokenizer with its special tokens, as /tokenize "
                f"gives them. Or else {_SEND_TEXT}",
                field,
            )
        limit, cuts = self._limit(request)
        if len(ids) > limit:
            if not cuts:
                raise self._too_long(len(ids), field)
            ids = ids[: limit - len(ending)] + ending
        return PoolingInput(np.array(ids, np.int32))

    def _tokenize(
        self,
        request: PoolingRequest,
        field: str,
        texts: list[str],
        check_cancelled: Callable[[], None],
        query: str | None = None,
    ) -> list[PoolingInput]:
        """Tokenize texts, each of them as the second of a pair if there is a query."""
        limit, cuts = self._limit(request)
        max_characters = _MAX_CHARACTERS_PER_TOKEN * self._max_length
        inputs: list[PoolingInput] = []
        for first in range(0, len(texts), _TEXTS_PER_CALL):
            check_cancelled()
            whole = texts[first : first + _TEXTS_PER_CALL]
            encoded = self._encode([text[:max_characters] for text in whole], query, None, field)
            for text, each in zip(whole, encoded, strict=True):
                is_whole = len(text) <= max_characters
                if len(each.token_ids) <= limit and not is_whole:
                    [each] = self._encode([text], query, None, field)
                if len(each.token_ids) > limit:
                    if not cuts:
                        raise self._too_long(
                            len(each.token_ids), f"{field}.{len(inputs)}", is_whole
                        )
                    [each] = self._encode([text[:max_characters]], query, limit, field)
                if len(each.token_ids) == 0:
                    raise RequestError("it has no tokens", f"{field}.{len(inputs)}")
                inputs.append(each)
        return inputs

    def _encode(
        self, texts: list[str], query: str | None, limit: int | None, field: str
    ) -> list[PoolingInput]:
        sides = [texts] if query is None else [[query] * len(texts), texts]
        if self._recipe.lowercases:
            sides = [[text.lower() for text in side] for side in sides]
        try:
            with self._lock:
                encoded = self._hf_tokenizer(
                    *sides,
                    truncation=limit is not None,
                    max_length=limit,
                    return_attention_mask=False,
                    verbose=False,
                )
        except Exception as error:
            detail = summarize_error(error)
            raise RequestError("the tokenizer cannot read it", field, detail) from error
        inputs = []
        for index, ids in enumerate(encoded["input_ids"]):
            self.tokenizer.require_in_vocabulary([max(ids, default=0)], field)
            type_ids = None
            if "token_type_ids" in encoded:
                type_ids = np.array(encoded["token_type_ids"][index], np.int32)
            inputs.append(PoolingInput(np.array(ids, np.int32), type_ids))
        return inputs

    def _from_template(
        self, request: RerankRequest, prompt: str, text: str, index: int
    ) -> PoolingInput:
        """Write a pair as the chat that a causal reranker answers. Only the document is cut."""
        limit, cuts = self._limit(request)
        messages = [{"role": "system", "content": prompt}] if prompt else []
        messages.append({"role": "query", "content": request.query})
        kept = text[: _MAX_CHARACTERS_PER_TOKEN * self._max_length] if cuts else text
        self.tokenizer.require_plausible_length([kept], None if cuts else limit, "documents")
        while True:
            with self._lock:
                chat = [*messages, {"role": "document", "content": kept}]
                ids = self._hf_tokenizer.apply_chat_template(chat, return_dict=False)
            if len(ids) <= limit:
                return PoolingInput(np.array(ids, np.int32))
            if not cuts or not kept:
                raise self._too_long(len(ids), f"documents.{index}")
            kept = kept[: len(kept) * limit // len(ids)]


def _decode_openai_ids(inputs: list[list[int]]) -> list[str]:
    """Return the texts of ids that were meant for one of OpenAI's models, as LangChain's are."""
    import tiktoken

    try:
        encoding = tiktoken.get_encoding(_OPENAI_ENCODING)
        return [encoding.decode(ids) for ids in inputs]
    except Exception as error:
        raise RequestError(
            f"with one of OpenAI's model names, ids are read as {_OPENAI_ENCODING}'s, and that "
            f"failed: {_SEND_TEXT}",
            "input",
            summarize_error(error),
        ) from error
