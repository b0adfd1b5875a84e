"""This module defines the request bodies of /v1/embeddings and /v1/rerank."""

from typing import ClassVar, Literal, cast

from pydantic import AliasChoices, Field, StrictInt, field_validator

from worker.options import Task
from worker.request_types.base import Integer, List, RequestBody
from worker.request_types.json_values import Json


class PoolingRequest(RequestBody):
    """An embedder and a reranker both take these fields."""

    checks_model_name = True

    truncate: bool = Field(False, description="Cut input that is too long, and do not refuse it.")
    truncate_prompt_tokens: Integer | None = Field(
        None,
        ge=-1,
        description="Cut each input to so many tokens. -1 stands for the context.",
    )
    truncation_side: Literal["right"] = "right"
    prompt_name: str | None = Field(
        None,
        validation_alias=AliasChoices("prompt_name", "input_type"),
        description="Which of the checkpoint's prefixes to use, such as query or document.",
    )

    @field_validator("truncate", mode="before")
    @classmethod
    def _read_cohere_words(cls, value: object) -> object:
        return {"END": True, "NONE": False}.get(value, value) if isinstance(value, str) else value


class EmbeddingRequest(PoolingRequest):
    task: ClassVar[Task] = "embed"
    refused_fields: ClassVar[dict[str, str]] = {"messages": "send the text as input"}

    input: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Integer | None = Field(None, ge=1, description="Keep only the first so many.")
    add_special_tokens: Literal[True] = True

    @property
    def inputs(self) -> list[str] | list[list[int]]:
        """Return `input` as a list of texts, or as a list of lists of token ids."""
        value = self.input
        is_single = isinstance(value, str) or (value and isinstance(value[0], int))
        return cast(list[str] | list[list[int]], [value] if is_single else value)


class RerankRequest(PoolingRequest):
    task: ClassVar[Task] = "rerank"
    refused_fields: ClassVar[dict[str, str]] = {"rank_fields": "send each document as one text"}

    query: str
    documents: List[str | Json] = Field(validation_alias=AliasChoices("documents", "texts"))
    top_n: Integer | None = Field(None, ge=0, description="Return only the best. 0 is all.")
    return_documents: bool = True
    max_tokens_per_doc: Integer | None = Field(
        None, ge=1, description="Cut each document to so many tokens, and then to the context."
    )

    @field_validator("documents")
    @classmethod
    def _require_texts(cls, documents: list[str | Json]) -> list[str | Json]:
        for document in documents:
            if isinstance(document, dict) and not isinstance(document.get("text"), str):
                raise ValueError('a document must be a string, or an object with "text"')
        return documents

    @property
    def texts(self) -> list[str]:
        return [each if isinstance(each, str) else each["text"] for each in self.documents]
