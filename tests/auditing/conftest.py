"""An audit is tested on the tiny models and tokenizers that the scorers are."""

from tests.llm.conftest import (  # noqa: F401
    build,
    bytewise,
    chatty,
    gpt,
    plain,
    rows,
    saved,
    write_csv,
)
