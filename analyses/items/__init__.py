"""The items of an audit, with their candidates and tokens, as they are settled before any model runs."""
