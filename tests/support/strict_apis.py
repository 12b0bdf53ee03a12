"""Mocks of each provider's API that reject what its documentation says the real service rejects.

Each takes the agent's reply as a Chat Completions message, and returns it in its own format.
"""

import json
import re
from typing import ClassVar

from tests.support.server import RawResponse, find_history_error

SIGNATURE = "signed-by-the-mock"
TOOL_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
INPUT_TOKENS, CACHED_TOKENS, OUTPUT_TOKENS = 100, 60, 10


def reject(message, status=400):
    return RawResponse(status, {"error": {"message": message, "type": "invalid_request_error"}})


def is_strict_schema(schema):
    is_closed = schema.get("additionalProperties") is False
    return is_closed and all("type" in field for field in schema["properties"].values())


class StrictApi:
    """A `MockServer` handler. Set `reply`, `ending` (a key of `endings`) or `refused_field`."""

    fields = ""
    path = "/v1/chat/completions"
    key_header = ("authorization", "Bearer {}")
    limit_field = "max_tokens"

    def __init__(self):
        self.reply = lambda turn_count: {"content": "Done."}
        self.ending, self.refused_field, self.rejections = "complete", None, []

    def __call__(self, body):
        error = self.find_error(body)
        for name in body.keys() - {"model", "tools", *self.fields.split()}:
            error = f"Unknown parameter: '{name}'."
        if self.refused_field in body or self.refused_field in body.get("options", ()):
            error = f"Unsupported parameter: '{self.refused_field}' is not supported."
        if error:
            self.rejections.append(error)
            return reject(error)
        message = self.reply(self.count_turns(body))
        return RawResponse(200, self.encode_reply(message, self.endings[self.ending]))

    def count_turns(self, body):
        return sum(message["role"] == "assistant" for message in body["messages"])


class ChatApi(StrictApi):
    fields = (
        "messages temperature top_p max_tokens max_completion_tokens seed stop tool_choice "
        "parallel_tool_calls reasoning_effort response_format logprobs top_logprobs"
    )
    endings: ClassVar = {"complete": "stop", "length": "length", "unknown": "new_reason"}

    def find_error(self, body):
        if "tool_choice" in body and "tools" not in body:
            return "'tool_choice' is only allowed when 'tools' are specified."
        functions = [tool["function"] for tool in body.get("tools", ())]
        functions += [c["function"] for m in body["messages"] for c in m.get("tool_calls", ())]
        if not all(TOOL_NAME.fullmatch(function["name"]) for function in functions):
            return "Invalid 'tools[0].function.name': string does not match pattern."
        if any(m["role"] == "tool" and "'image_url'" in str(m) for m in body["messages"]):
            return "Invalid 'messages[3]'. Image URLs are only allowed for role 'user'."
        definition = body.get("response_format", {}).get("json_schema", {})
        if definition.get("strict") and not is_strict_schema(definition["schema"]):
            return "Invalid schema: 'additionalProperties' is required to be false."
        return find_history_error(body["messages"])

    def encode_reply(self, message, finish_reason):
        usage = {
            "prompt_tokens": INPUT_TOKENS,
            "completion_tokens": OUTPUT_TOKENS,
            "prompt_tokens_details": {"cached_tokens": CACHED_TOKENS},
        }
        return {"choices": [{"message": message, "finish_reason": finish_reason}], "usage": usage}


class AzureChatApi(ChatApi):
    path = "/openai/v1/chat/completions"
    key_header = ("api-key", "{}")


class GeminiApi(ChatApi):
    fields = ChatApi.fields.replace(" seed", "")

    def find_error(self, body):
        for calls in filter(None, (message.get("tool_calls") for message in body["messages"])):
            signature = calls[0].get("extra_content", {}).get("google", {}).get("thought_signature")
            if signature is None:
                return "Function call is missing a thought_signature in functionCall parts."
            if signature not in (SIGNATURE, "skip_thought_signature_validator"):
                return "Corrupted thought signature."
        return super().find_error(body)

    def encode_reply(self, message, finish_reason):
        signature = {"extra_content": {"google": {"thought_signature": SIGNATURE}}}
        calls = [call | signature for call in message.get("tool_calls", ())]
        return super().encode_reply(message | {"tool_calls": calls}, finish_reason)


class ResponsesApi(StrictApi):
    fields = (
        "input instructions temperature top_p max_output_tokens tool_choice parallel_tool_calls "
        "reasoning text store include top_logprobs"
    )
    path = "/v1/responses"
    limit_field = "max_output_tokens"
    endings: ClassVar = {
        "complete": {"status": "completed"},
        "length": {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}},
        "unknown": {"status": "cancelled"},
    }

    def count_turns(self, body):
        return sum(item.get("type", "").endswith("call_output") for item in body["input"])

    def find_error(self, body):
        items = body["input"]
        if not all(TOOL_NAME.fullmatch(x.get("name", "x")) for x in items + body.get("tools", [])):
            return "Invalid 'tools[0].name': string does not match pattern."
        outputs = [(i["type"], i["call_id"]) for i in items if "output" in i]
        calls = [i for i in items if i.get("type", "").endswith("_call")]
        if outputs != [(f"{call['type']}_output", call["call_id"]) for call in calls]:
            return "No tool output found for function call."
        for previous_item, item in zip([{}, *items], items, strict=False):
            if item.get("type") == "reasoning" and item.get("encrypted_content") != SIGNATURE:
                return "invalid_encrypted_content: The encrypted content could not be verified."
            if item.get("id", "").startswith("fc_") and previous_item.get("type") != "reasoning":
                return "Item 'fc_1' was provided without its required 'reasoning' item."
        definition = body.get("text", {}).get("format", {})
        if definition.get("strict") and not is_strict_schema(definition["schema"]):
            return "Invalid schema: 'additionalProperties' is required to be false."
        return None

    def encode_reply(self, message, ending):
        items = []
        if text := message.get("content"):
            content = [{"type": "output_text", "text": text}]
            items.append({"type": "message", "role": "assistant", "content": content})
        for call in message.get("tool_calls", ()):
            items += [
                {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": SIGNATURE},
                {"type": "function_call", "id": "fc_1", "call_id": call["id"], **call["function"]},
            ]
        usage = {
            "input_tokens": INPUT_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
            "input_tokens_details": {"cached_tokens": CACHED_TOKENS},
        }
        return {"output": items, "usage": usage, **ending}


class AzureResponsesApi(ResponsesApi):
    path = "/openai/v1/responses"
    key_header = AzureChatApi.key_header


class MessagesApi(StrictApi):
    fields = (
        "messages system max_tokens temperature top_p top_k stop_sequences tool_choice thinking "
        "output_config metadata cache_control"
    )
    path = "/v1/messages"
    key_header = ("x-api-key", "{}")
    endings: ClassVar = {"complete": "end_turn", "length": "max_tokens", "unknown": "pause_turn"}
    max_output_tokens = 64_000

    def find_error(self, body):
        if "max_tokens" not in body:
            return "max_tokens: Field required"
        if body["max_tokens"] > self.max_output_tokens:
            return f"max_tokens: {body['max_tokens']} > {self.max_output_tokens}, the maximum"
        for tool in body.get("tools", ()):
            if not TOOL_NAME.fullmatch(tool["name"]) or tool["input_schema"]["type"] != "object":
                return "tools.0.custom: invalid tool"
        schema = body.get("output_config", {}).get("format", {}).get("schema")
        if schema and not is_strict_schema(schema):
            return "'additionalProperties' must be explicitly set to false"
        pending_ids, used_ids, loop_start = [], set(), None
        for index, message in enumerate(body["messages"]):
            if message["role"] != ("user", "assistant")[index % 2]:
                return f"messages.{index}: roles must alternate"
            content = message["content"]
            blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
            if not blocks or any(b["type"] == "text" and not b["text"].strip() for b in blocks):
                return f"messages.{index}: text content blocks must be non-empty"
            if [block.get("tool_use_id") for block in blocks[: len(pending_ids)]] != pending_ids:
                return f"messages.{index}: `tool_use` ids without `tool_result` blocks after them"
            if any(b["type"] == "thinking" and b.get("signature") != SIGNATURE for b in blocks):
                return f"messages.{index}.content.0: Invalid `signature` in `thinking` block"
            if message["role"] == "assistant":
                loop_start = loop_start or blocks[0]
            elif not pending_ids:
                loop_start = None
            pending_ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
            if not all(map(TOOL_NAME.fullmatch, pending_ids)) or used_ids & set(pending_ids):
                return f"messages.{index}: `tool_use` ids must be valid and unique"
            used_ids.update(pending_ids)
        if "thinking" in body and loop_start and loop_start["type"] != "thinking":
            return "messages.1.content.0.type: Expected `thinking` or `redacted_thinking`."
        return None

    def encode_reply(self, message, stop_reason):
        blocks = [{"type": "thinking", "thinking": "", "signature": SIGNATURE}]
        blocks += [{"type": "text", "text": message["content"]}] if message.get("content") else []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": name, "input": arguments})
        usage = {
            "input_tokens": INPUT_TOKENS - CACHED_TOKENS - 5,
            "cache_creation_input_tokens": 5,
            "cache_read_input_tokens": CACHED_TOKENS,
            "output_tokens": OUTPUT_TOKENS,
        }
        return {"content": blocks, "stop_reason": stop_reason, "usage": usage}


class OllamaApi(StrictApi):
    fields = "messages options format think stream truncate shift logprobs top_logprobs"
    path = "/api/chat"
    limit_field = "num_predict"
    endings: ClassVar = {"complete": "stop", "length": "length", "unknown": "unload"}

    def find_error(self, body):
        for message in body["messages"]:
            arguments = [call["function"]["arguments"] for call in message.get("tool_calls", ())]
            if isinstance(message["content"], list) or any(type(a) is str for a in arguments):
                return "json: cannot unmarshal into Go struct field ChatRequest.messages"
        return None

    def encode_reply(self, message, done_reason):
        calls = [
            {
                "function": call["function"]
                | {"arguments": json.loads(call["function"]["arguments"])}
            }
            for call in message.get("tool_calls", ())
        ]
        return {
            "message": message | {"tool_calls": calls},
            "done_reason": done_reason,
            "prompt_eval_count": INPUT_TOKENS,
            "eval_count": OUTPUT_TOKENS,
        }


STRICT_APIS = {
    "ollama": OllamaApi,
    "openai": ChatApi,
    "openai-responses": ResponsesApi,
    "anthropic": MessagesApi,
    "gemini": GeminiApi,
    "azure": AzureChatApi,
    "azure-responses": AzureResponsesApi,
}
