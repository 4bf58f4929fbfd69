"""The one error that this package raises."""


class VocabExtenderError(Exception):
    """The input cannot be handled. The message names the cause and the way out, and nothing was changed."""
