from counting import tokens_run  # noqa: F401
