import pytest

from tests.support import save_tiny


@pytest.fixture(scope="package")
def small_llama(tmp_path_factory):
    """Return a tiny model with a tiny tokenizer, which loads fast. Tests must not change it."""
    folder, _ = save_tiny(tmp_path_factory.mktemp("model"), "llama")
    return folder
