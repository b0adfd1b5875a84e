"""This module infers the markers around a model's reasoning and around its answer."""

from dataclasses import replace

from worker.tool_calls.format import ReasoningFormat, ReplyFormat
from worker.tool_calls.markup import (
    common_prefix,
    common_suffix,
    markup_pattern,
    split_atoms,
    starts_with_tag,
)
from worker.tool_calls.probes import ANSWER, FUNCTION, REASONING, assistant_turn
from worker.tool_calls.template_replies import ONE_ARGUMENT, TemplateReplies


def infer_reasoning_and_answer(replies: TemplateReplies, source: str) -> ReplyFormat:
    """Return a format with the template's reasoning and answer markers, and default tool calls."""
    plain_reply = replies.text_of(assistant_turn(ANSWER))
    before_answer, answer, after_answer = plain_reply.partition(ANSWER)
    reasoning = _reasoning_from_replies(replies, before_answer) or _reasoning_from_source(source)

    answer_open = ""
    if answer:
        answer_open = strip_empty_reasoning(before_answer, reasoning)
    # A tag after the answer closes it only if something opened it, or if an end token follows.
    # Otherwise that tag may be what ends the turn.
    answer_close = replies.before_end_token(after_answer)
    may_be_wrapped = bool(answer_open.strip()) or replies.has_end_token(after_answer)
    if not may_be_wrapped or not starts_with_tag(answer_close):
        answer_close = ""
    return ReplyFormat(reasoning=reasoning, answer_open=answer_open, answer_close=answer_close)


def strip_empty_reasoning(text: str, reasoning: ReasoningFormat) -> str:
    """Return a reply without the empty reasoning, such as `<think></think>`, at its start."""
    for marker in (reasoning.open, reasoning.close):
        if match := markup_pattern(marker).match(text):
            text = text[match.end() :].lstrip()
    return text


def _reasoning_from_source(source: str) -> ReasoningFormat:
    """Look for the usual markers in the Jinja source, for templates that drop past reasoning."""
    reasoning = ReasoningFormat()
    if "[THINK]" in source:
        reasoning = ReasoningFormat("[THINK]", "[/THINK]")
    return replace(reasoning, in_template=reasoning.close in source or reasoning.open in source)


def _reasoning_from_replies(
    replies: TemplateReplies, before_plain_answer: str
) -> ReasoningFormat | None:
    """Return the markers that the template writes around reasoning, or None if it writes none.

    `before_plain_answer` is the text before an answer that has no reasoning.
    """
    if not replies.writes_reasoning:
        return None
    if REASONING in replies.reasoning_and_answer:
        open_marker = replies.reasoning_and_answer.partition(REASONING)[0]
        close_marker = _close_marker_before_answer(replies, before_plain_answer)
    else:  # The template keeps reasoning only beside a tool call.
        open_marker = replies.reasoning_and_call.partition(REASONING)[0]
        close_marker = _close_marker_before_call(replies)
    if not open_marker.strip():
        open_marker = replies.reasoning_open_in_prompt(close_marker)
    if not open_marker.strip() or not close_marker.strip():
        return None
    return ReasoningFormat(open_marker, close_marker, in_template=True)


def _close_marker_before_answer(replies: TemplateReplies, before_plain_answer: str) -> str:
    """Return the text between reasoning and an answer, less the text that opens any answer."""
    after_reasoning = replies.reasoning_and_answer.partition(REASONING)[2]
    up_to_answer = after_reasoning.partition(ANSWER)[0].rstrip()
    answer_open = common_suffix(before_plain_answer.rstrip(), up_to_answer)
    close_marker = up_to_answer.removesuffix(answer_open)
    if close_marker.strip():
        return close_marker

    # The template writes empty reasoning before a plain answer, so that comparison left nothing.
    # The marker is then the text that follows reasoning both before an answer and before a call.
    up_to_call = replies.reasoning_and_call.partition(REASONING)[2]
    close_marker = common_prefix(up_to_answer, up_to_call)
    if close_marker.strip():
        return close_marker
    return up_to_answer


def _close_marker_before_call(replies: TemplateReplies) -> str:
    """Return the text between reasoning and a function's name, less the call's own header."""
    after_reasoning = replies.reasoning_and_call.partition(REASONING)[2]
    up_to_name = after_reasoning.partition(FUNCTION)[0]
    plain_call = replies.text_of(assistant_turn("", ONE_ARGUMENT))
    header_start = common_suffix(plain_call.partition(FUNCTION)[0], up_to_name)
    close_marker = up_to_name.removesuffix(header_start).strip()
    if close_marker:
        return close_marker
    # The template writes empty reasoning before a plain call, so take only the first atom.
    return split_atoms(up_to_name.lstrip())[0]
