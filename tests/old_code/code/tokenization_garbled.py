from transformers import PreTrainedTokenizerFast


class GarbledTokenizerFast(PreTrainedTokenizerFast):
    """Its tokenizer.json has another vocabulary than the slow class's model."""
