"""These helpers save small embedders and rerankers with sentence-transformers itself."""

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from tests.support import EMBEDDER

TEXTS = [
    "The well is deep.",
    "A river runs by the old farm, and in spring it floods the lower field. " * 3,
    "Hi",
    "  Naïve café, 北京 and 🙂 ",
    "How deep is the well behind the farm?",
    "It is forty-two metres deep.",
]
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
}


def save_backbone(folder, kind="bert", auto_class=AutoModel, **values):
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER, model_max_length=100)
    config = AutoConfig.for_model(
        kind, vocab_size=len(tokenizer), pad_token_id=0, **(_SIZES | values)
    )
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def save_embedder(folder, kind="bert", mode="mean", steps=(), include_prompt=True, **options):
    """Save an embedder whose pooling is followed by `steps`, and return it."""
    transformer = Transformer(save_backbone(folder, kind))
    pooling = Pooling(_SIZES["hidden_size"], mode, include_prompt=include_prompt)
    model = SentenceTransformer(modules=[transformer, pooling, *steps], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return model


def save_reranker(folder, kind="bert"):
    save_backbone(folder, kind, AutoModelForSequenceClassification, num_labels=1)
    model = CrossEncoder(str(folder), device="cpu")
    model.save(str(folder), create_model_card=False)
    return model
