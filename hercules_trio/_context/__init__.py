"""Fits a transcript into a model's context window.

Nothing here does I/O. `_run/compaction.py` decides when a prompt is too big, and calls these
modules to find out what to send instead.

- `tokens.py` estimates sizes, and divides a window between the input and the reply.
- `trimming.py` chooses a smaller view, and `view.py` applies a view to a transcript.
- `history.py` indexes the earlier messages, so that a run need not read those it does not send.
- `summary.py` writes the prompts that ask the model for a summary.
- `overflow.py` learns the size of a window from how the server behaves.

They share these terms.

view
    A `View` (`_types/view.py`) says, by index, which messages the model is shown and how they are
    shortened. The transcript itself is never changed.
request
    The user's current message. Every view shows its text in full.
round
    An assistant message together with the results of its tool calls. A view never splits one,
    because providers refuse a result without its call. The *latest round* is the last of them, or
    the request if the model has not yet replied to it.
media
    Pictures and PDFs, as opposed to attached text.
placeholder
    A short note that replaces a tool's result or an attachment. `View` has its own words for this:
    such a result is *stubbed*, and such an attachment is *detached*.
cut
    To remove the middle of a text, and leave a note of how much is missing.
weight
    A size in approximate tokens that depends only on the text, and not on the model's tokenizer.
rate
    The tokens that one model counts for each unit of weight. `TokenEstimator` works it out from
    the provider's count of the previous prompt.
"""
