"""This module finds out which forms of conversation a chat template can write.

It never goes by a model's name. It renders small probe conversations, in which every text is a
unique word, and looks for those words in the prompt.
"""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, get_args

from worker.inputs.message_transforms import CallIdStyle, Messages
from worker.tool_calls import probes

# The tools reach a template in the variable `tools` or `xml_tools`, or in the `tools` field of a
# system message. For a template that reads none of these, they are described in the prompt's text.
ToolPlacement = Literal["tools", "xml_tools", "system_message_field", "prompt_text"]

# A template that reads the tools from a message has `message.tools` or `message["tools"]`.
_READS_TOOLS_FROM_MESSAGE = re.compile(r"""\w(\.tools\b|\[['"]tools['"]\])""")
_MENTIONS_TOOL_ROLE = re.compile(r"""["']tool["']""")
# A prompt has this text if the template printed a call's arguments as a Python dict, not as JSON.
_PYTHON_DICT_START = f"{{'{probes.KEYS[0]}': '"

# Two system messages are told apart by their words, which are borrowed from other roles.
_SYSTEM_WORD = probes.REASONING
_OTHER_SYSTEM_WORD = probes.RESULT
_SYSTEM_MESSAGE = {"role": "system", "content": _SYSTEM_WORD}
_OTHER_SYSTEM_MESSAGE = {"role": "system", "content": _OTHER_SYSTEM_WORD}
# These words stand for the name, the argument and the result of a probe's tool call.
_TOOL_CALL_WORDS = [probes.FUNCTION, probes.VALUES[0], probes.RESULT]


@dataclass(frozen=True)
class TemplateFeatures:
    """These features say what a chat template supports and needs.

    With the defaults, the template gets the messages as the client sent them.
    """

    # The template needs the tools as JSON text in `functions`, and the date in `datetime`.
    needs_functions_variable: bool = False
    # The template needs a reasoning field on every assistant message, even if it is empty.
    needs_reasoning_field: bool = False

    supports_system_role: bool = True
    # The template writes a system message that is not the first message.
    supports_late_system: bool = True
    # Some templates write the system message into the last message, and only if that is the
    # user's. They lose it when the conversation ends with a tool result.
    keeps_system_after_tool_result: bool = True
    # The template takes consecutive messages of one role.
    supports_repeated_roles: bool = True

    tool_placement: ToolPlacement = "tools"
    supports_tool_calls: bool = True
    supports_tool_role: bool = True
    supports_parallel_calls: bool = True
    supports_content_with_calls: bool = True
    call_id_style: CallIdStyle = "given"
    # The template needs a call's arguments as JSON text, not as an object.
    needs_string_arguments: bool = False
    # The template needs None, not an empty string, as the content of a message with only calls.
    needs_null_content: bool = False


# This renders messages as if the template had the given features, and with the probe tool if the
# flag is true. It returns an empty string if the template raises an error.
RenderProbe = Callable[[TemplateFeatures, Messages, bool], str]


def detect_template_features(source: str, render_probe: RenderProbe) -> TemplateFeatures:
    """Return the features of the chat template whose Jinja source is given."""
    return _FeatureDetector(source, render_probe).detect()


class _FeatureDetector:
    """A detector settles one feature at a time. Each probe uses the features found before it."""

    def __init__(self, source: str, render_probe: RenderProbe) -> None:
        self._source = source
        self._render_probe = render_probe
        self._features = TemplateFeatures()

    def detect(self) -> TemplateFeatures:
        self._detect_functions_variable()
        self._detect_tool_placement()
        self._detect_reasoning_field()
        self._detect_system_role()
        if "tool_calls" in self._source:
            self._detect_tool_call_form()
        else:
            self._detect_tool_role()
        self._detect_limits_of_tool_use()
        return self._features

    def _detect_functions_variable(self) -> None:
        self._adopt_if_it_helps(
            replace(self._features, needs_functions_variable=True),
            messages=[probes.USER_TURN],
            expected_words=[probes.QUESTION],
            with_tools=False,
        )

    def _detect_tool_placement(self) -> None:
        placements: list[ToolPlacement] = ["tools"]
        if _READS_TOOLS_FROM_MESSAGE.search(self._source):
            placements.append("system_message_field")
        placements.append("xml_tools")
        for placement in placements:
            candidate = replace(self._features, tool_placement=placement)
            if self._writes(candidate, [probes.USER_TURN], [probes.FUNCTION]):
                self._features = candidate
                return
        self._features = replace(self._features, tool_placement="prompt_text")

    def _detect_reasoning_field(self) -> None:
        self._adopt_if_it_helps(
            replace(self._features, needs_reasoning_field=True),
            messages=[probes.USER_TURN, probes.assistant_turn(probes.ANSWER), probes.USER_TURN],
            expected_words=[probes.ANSWER],
        )

    def _detect_system_role(self) -> None:
        if not self._writes(self._features, [_SYSTEM_MESSAGE, probes.USER_TURN], [_SYSTEM_WORD]):
            self._features = replace(self._features, supports_system_role=False)

        answer = probes.assistant_turn(probes.ANSWER)
        messages = [
            _OTHER_SYSTEM_MESSAGE,
            probes.USER_TURN,
            answer,
            _SYSTEM_MESSAGE,
            probes.USER_TURN,
        ]
        if not self._writes(self._features, messages, [_SYSTEM_WORD, _OTHER_SYSTEM_WORD]):
            self._features = replace(self._features, supports_late_system=False)

    def _detect_tool_call_form(self) -> None:
        """Find the form in which a template that reads `tool_calls` writes a call and a result."""
        # The forms that change the client's messages least come first.
        forms = itertools.product(
            (True, False), get_args(CallIdStyle), (False, True), (False, True)
        )
        for supports_tool_role, call_id_style, needs_string_arguments, needs_null_content in forms:
            candidate = replace(
                self._features,
                supports_tool_role=supports_tool_role,
                call_id_style=call_id_style,
                needs_string_arguments=needs_string_arguments,
                needs_null_content=needs_null_content,
            )
            if self._writes(candidate, probes.tool_call_history(1), _TOOL_CALL_WORDS):
                self._features = candidate
                return

    def _detect_tool_role(self) -> None:
        """Find out if a template that never reads `tool_calls` has a role for tool results."""
        self._features = replace(self._features, supports_tool_calls=False)
        # A probe alone would mislead: a template that knows nothing of tools may echo any role.
        reads_tools_variable = self._features.tool_placement in ("tools", "xml_tools")
        knows_of_tools = reads_tools_variable or _MENTIONS_TOOL_ROLE.search(self._source)
        if knows_of_tools and self._writes(
            self._features, probes.tool_call_history(1), _TOOL_CALL_WORDS
        ):
            return
        self._features = replace(self._features, supports_tool_role=False)

    def _detect_limits_of_tool_use(self) -> None:
        """Find what the template loses from a conversation that has tool calls."""
        self._adopt_if_it_helps(
            replace(self._features, supports_parallel_calls=False),
            messages=probes.tool_call_history(2),
            expected_words=list(probes.VALUES),
        )
        self._adopt_if_it_helps(
            replace(self._features, keeps_system_after_tool_result=False),
            messages=[_SYSTEM_MESSAGE, *probes.tool_call_history(1)],
            expected_words=[_SYSTEM_WORD],
        )
        self._adopt_if_it_helps(
            replace(self._features, supports_content_with_calls=False),
            messages=probes.tool_call_history(1, probes.ANSWER),
            expected_words=[probes.ANSWER, *_TOOL_CALL_WORDS],
        )

    def _adopt_if_it_helps(
        self,
        candidate: TemplateFeatures,
        *,
        messages: Messages,
        expected_words: list[str],
        with_tools: bool = True,
    ) -> None:
        """Switch to `candidate` if the words are missing from the prompt, and it restores them."""
        if self._writes(self._features, messages, expected_words, with_tools=with_tools):
            return
        if self._writes(candidate, messages, expected_words, with_tools=with_tools):
            self._features = candidate

    def _writes(
        self,
        features: TemplateFeatures,
        messages: Messages,
        expected_words: list[str],
        *,
        with_tools: bool = True,
    ) -> bool:
        """Return True if the prompt has all of the words, and has no arguments as a Python dict."""
        prompt = self._render_probe(features, messages, with_tools)
        if len(messages) > 1 and messages[0] is probes.USER_TURN:
            # The tool's definition has some of the same words, so only what follows it counts.
            prompt = prompt.partition(probes.QUESTION)[2]
        if _PYTHON_DICT_START in prompt:
            return False
        return all(word in prompt for word in expected_words)
