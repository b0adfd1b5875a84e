"""This module renders a Jinja chat template, and adapts each conversation to what it supports."""

import copy
import inspect
import json
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from datetime import date
from functools import cache, partial

from jinja2 import Template
from jinja2.sandbox import SandboxedEnvironment
from transformers.utils.chat_template_utils import _compile_jinja_template

from worker.inputs import message_transforms as transforms
from worker.inputs.dropped_messages import require_every_message
from worker.inputs.end_of_turn import find_end_of_turn_tokens
from worker.inputs.message_transforms import Messages
from worker.inputs.template_features import TemplateFeatures, detect_template_features
from worker.inputs.tool_results import sort_results_by_call
from worker.request_types.json_values import Json
from worker.request_types.messages import SYSTEM_ROLES
from worker.tool_calls import probes
from worker.tool_calls.format import ReplyFormat, ToolCallFormat
from worker.tool_calls.infer import infer_reply_format
from worker.tool_calls.markup import NAME
from worker.tool_calls.schemas import schema_alternatives

# This Unicode noncharacter marks the end of a message that is to be continued.
_CONTINUATION_MARKER = "\ufdd1"


@dataclass(frozen=True)
class _Attempt:
    """An attempt is one way to put a conversation to the template."""

    features: TemplateFeatures
    messages: Messages
    tools: list[Json]


class ChatTemplate:
    """A chat template writes a conversation as the text of a prompt.

    The constructor renders probe conversations to learn three things about the template: which
    messages it can write, which tokens end a reply, and how a reply writes reasoning and calls.
    """

    def __init__(
        self,
        source: str,
        token_variables: Json,
        eos_tokens: Collection[str],
        control_tokens: Collection[str] = (),
    ) -> None:
        """Probe the template whose Jinja source is given.

        `token_variables` holds template variables such as `bos_token`. `control_tokens` are the
        tokenizer's added and special tokens, any of which may turn out to end a reply.
        """
        self.source = source
        self._token_variables = token_variables
        # GLM-4's template takes the name of a called function from a message's `metadata`.
        self._calls_use_metadata = (
            "metadata" in source and "tools" in source and "tool_calls" not in source
        )
        # The probes need a reply format too, so the default serves until the real one is known.
        self.reply_format = ReplyFormat()
        self._needs_content_parts = _ignores_plain_content(source, token_variables)
        self._features = detect_template_features(
            source, partial(self._render_probe, add_generation_prompt=True)
        )

        render_probe = partial(self._render_probe, self._features)
        # A reply stops at these tokens, as well as at the EOS tokens.
        self.end_of_turn_tokens = find_end_of_turn_tokens(render_probe, control_tokens, eos_tokens)
        stop_tokens = {*eos_tokens, *self.end_of_turn_tokens}
        self.reply_format = infer_reply_format(
            render_probe, source, stop_tokens, self._features.supports_tool_calls
        )
        if self._calls_use_metadata:
            # Such a model writes a call as the function's name, a line break and the arguments.
            call_format = ToolCallFormat(f"{NAME}\n", None, "")
            self.reply_format = replace(
                self.reply_format, tool_calls=call_format, has_native_tool_calls=True
            )

    def render(self, messages: Messages, tools: list[Json], variables: Json) -> str:
        """Return the prompt for a conversation.

        If no form of the conversation works, this raises the error of the first form: either the
        template's own, or DroppedMessageError.
        """
        messages = sort_results_by_call(messages)
        if variables.get("continue_final_message"):
            return self._render_continuation(messages, tools, variables)
        return self._render_with_fallbacks(messages, tools, variables)

    def _render_continuation(self, messages: Messages, tools: list[Json], variables: Json) -> str:
        """Return the prompt up to the end of the last message's text, for the model to continue."""
        *earlier_messages, last_message = messages
        # The space after the marker shows if the template trims the text of a message.
        marked_content = last_message["content"] + _CONTINUATION_MARKER + " "
        messages = [*earlier_messages, {**last_message, "content": marked_content}]
        prompt = self._render_with_fallbacks(messages, tools, variables)

        before_marker, marker, after_marker = prompt.rpartition(_CONTINUATION_MARKER)
        if not marker:
            raise ValueError("it does not write the last turn")
        template_trims = not after_marker.startswith(" ")
        if template_trims:
            return before_marker.rstrip()
        return before_marker

    def _render_with_fallbacks(self, messages: Messages, tools: list[Json], variables: Json) -> str:
        errors = []
        for attempt in self._attempts(messages, tools):
            render = partial(
                self._render_once, attempt.features, tools=attempt.tools, variables=variables
            )
            try:
                prompt = render(attempt.messages)
                require_every_message(render, attempt.messages, prompt)
            except Exception as error:
                errors.append(error)
            else:
                return prompt
        raise errors[0]

    def _attempts(self, messages: Messages, tools: list[Json]) -> Iterator[_Attempt]:
        """Yield ever simpler forms of a conversation, for what the probes could not foresee."""
        yield _Attempt(self._features, messages, tools)

        complete_tools = list(map(_with_default_fields, tools))
        yield _Attempt(self._features, messages, complete_tools)

        features = replace(self._features, supports_repeated_roles=False)
        yield _Attempt(features, messages, complete_tools)

        messages = transforms.remove_reasoning(messages)
        yield _Attempt(features, messages, complete_tools)

        # The arguments of a call that was cut off are not JSON, so a template may fail on them.
        calls_as_text = replace(features, supports_tool_calls=False, supports_tool_role=False)
        yield _Attempt(calls_as_text, messages, complete_tools)

        # A template may drop a system message in some conversations only.
        yield _Attempt(replace(features, supports_system_role=False), messages, complete_tools)

        if tools:  # A tool's schema may be more than the template's macros can write.
            yield _Attempt(replace(features, tool_placement="prompt_text"), messages, tools)

    def _render_probe(
        self,
        features: TemplateFeatures,
        messages: Messages,
        /,
        tools: bool = True,
        **variables: object,
    ) -> str:
        """Render a probe conversation, or return an empty string if the template refuses it.

        If `tools` is true, the conversation offers the probe tool.
        """
        offered_tools = [probes.TOOL] if tools else []
        try:
            return self._render_once(features, messages, offered_tools, variables)
        except Exception:
            return ""

    def _render_once(
        self, features: TemplateFeatures, messages: Messages, tools: list[Json], variables: Json
    ) -> str:
        """Adapt the conversation to the features, and run the Jinja template on it."""
        messages = self._adapt_messages(features, messages)
        conversation_variables: Json = {"tools": None, "documents": None}
        if features.needs_functions_variable:
            conversation_variables["tools"] = []
            conversation_variables["functions"] = json.dumps(tools)
            conversation_variables["datetime"] = str(date.today())
        if tools:
            if features.tool_placement == "prompt_text":
                messages = transforms.describe_tools_in_text(
                    messages, tools, self.reply_format.tool_calls
                )
            elif features.tool_placement == "system_message_field":
                messages = [{"role": "system", "content": "", "tools": tools}, *messages]
            else:  # The other placements are the names of variables.
                conversation_variables[features.tool_placement] = tools
        conversation_variables["messages"] = transforms.split_content_into_parts(
            messages, always=self._needs_content_parts
        )

        # The template gets a copy, because it may change the lists and objects that it is given.
        all_variables = self._token_variables | variables | copy.deepcopy(conversation_variables)
        return _compile_template(self.source).render(all_variables)

    def _adapt_messages(self, features: TemplateFeatures, messages: Messages) -> Messages:
        """Rewrite whatever a template with these features would refuse or drop."""
        keep_system_role = features.supports_system_role
        if not features.keeps_system_after_tool_result and messages[-1]["role"] == "tool":
            keep_system_role = False
        would_lose_system = not keep_system_role and _has_system_message(messages)
        would_lose_late = not features.supports_late_system and _has_system_message(messages[1:])
        if would_lose_system or would_lose_late:
            messages = transforms.merge_consecutive_roles(
                messages, keep_system_role=keep_system_role
            )

        messages = self._adapt_tool_messages(features, messages)

        if not features.supports_repeated_roles:
            messages = transforms.merge_consecutive_roles(
                messages, keep_system_role=keep_system_role
            )
        if features.needs_null_content:  # This comes after merging, which needs strings.
            messages = transforms.set_empty_content_to_null(messages)
        return transforms.copy_reasoning_to_all_fields(
            messages, required=features.needs_reasoning_field
        )

    def _adapt_tool_messages(self, features: TemplateFeatures, messages: Messages) -> Messages:
        messages = transforms.assign_call_ids(messages, features.call_id_style)
        if self._calls_use_metadata:
            messages = transforms.write_calls_as_metadata(messages)
        elif not features.supports_tool_calls:
            messages = transforms.write_calls_as_text(messages, self.reply_format.tool_calls)
        if not features.supports_parallel_calls:
            messages = transforms.split_parallel_calls(messages)
        if not features.supports_content_with_calls:
            messages = transforms.split_content_from_calls(messages)
        if not features.supports_tool_role:
            messages = transforms.write_results_as_text(messages)
        if features.needs_string_arguments:
            messages = transforms.serialize_call_arguments(messages)
        return messages


def _ignores_plain_content(source: str, token_variables: Json) -> bool:
    """True for a template that writes a message only if its content is a list of parts."""
    text = "Is the well dry?"

    def writes(content: object) -> bool:
        variables = token_variables | {"messages": [{"role": "user", "content": content}]}
        try:
            return text in _compile_template(source).render(variables)
        except Exception:
            return False

    return not writes(text) and writes([{"type": "text", "text": text}])


def _has_system_message(messages: Messages) -> bool:
    return any(message["role"] in SYSTEM_ROLES for message in messages)


def _with_default_fields(tool: Json) -> Json:
    """Return the tool with the optional fields that templates take for granted filled in.

    These are the function's description and parameters, and each parameter's description and type.
    """
    function = {"description": "", **tool["function"]}
    parameters = {"type": "object", "properties": {}, **function.get("parameters", {})}
    if isinstance(parameters["properties"], dict):
        properties = {}
        for name, schema in parameters["properties"].items():
            if isinstance(schema, dict):
                schema = {"description": "", "type": _first_type(schema, parameters), **schema}
            properties[name] = schema
        parameters["properties"] = properties
    return {**tool, "function": {**function, "parameters": parameters}}


def _first_type(schema: Json, root_schema: Json) -> object:
    """Return the first type among a schema's alternatives, or "string" if none has a type."""
    for alternative in schema_alternatives(schema, root_schema):
        if "type" in alternative:
            return alternative["type"]
    return "string"


@cache
def _compile_template(source: str) -> Template:
    """Compile a template in transformers' sandbox, relaxed for templates made for other engines.

    Unlike in transformers, a template may change a list or a dict, and may pass `tojson` the
    generator that a filter such as `map` returns.
    """
    environment: SandboxedEnvironment = _compile_jinja_template("").environment.overlay()
    is_safe_attribute = partial(SandboxedEnvironment.is_safe_attribute, environment)
    environment.is_safe_attribute = is_safe_attribute  # type: ignore[method-assign]
    original_tojson = environment.filters["tojson"]

    def tojson(value: object, *args: object, **kwargs: object) -> object:
        if inspect.isgenerator(value):
            value = list(value)
        return original_tojson(value, *args, **kwargs)

    # The overlay shares its dict of filters with transformers' environment, so it gets a new one.
    environment.filters = {**environment.filters, "tojson": tojson}
    return environment.from_string(source)
