"""OpenAI's own package, which also holds each response against its types."""

import json
import math
import unittest
from typing import Any, Literal

import openai
import pydantic
from tiny import LETTER, ROOT, serve_tiny

HELLO = [{"role": "user", "content": "Hello"}]
THINKING = {"chat_template_kwargs": {"enable_thinking": True}, "reasoning_budget": 4}


class Light(pydantic.BaseModel):  # type: ignore[misc]  # mypy does not see the clients' environment.
    on: bool
    room: Literal["hall", "küche"]


class Client(unittest.TestCase):
    client: Any

    @classmethod
    def setUpClass(cls) -> None:
        flags = ["--api-key", "sesame", "--embedding-model", ROOT / "models/tiny/embed/bert.gguf"]
        url = cls.enterClassContext(serve_tiny(*flags)).url + "/v1"
        options = {"max_retries": 0, "_strict_response_validation": True}
        http = openai.DefaultHttpxClient(trust_env=False)
        cls.client = cls.enterClassContext(openai.OpenAI(base_url=url, api_key="sesame", http_client=http, **options))

    def both_ways(self, **fields: object) -> list[Any]:
        """The completion as it comes whole, and as the package puts it together from a stream."""
        fields = {"model": "any", "messages": HELLO, "seed": 1} | fields
        with self.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
            streamed = stream.until_done().current_completion_snapshot
        return [self.client.chat.completions.create(**fields), streamed]

    def test_the_model_is_listed(self) -> None:
        self.assertEqual([model.id for model in self.client.models.list()], ["llama", "bert"])
        self.assertEqual(self.client.models.retrieve("llama").owned_by, "pudu")

    def test_embeddings_are_the_same_in_base64(self) -> None:
        # Strictly, its types have no place for the base64 that it asks for.
        lenient = self.client.with_options(_extra_kwargs={"_strict_response_validation": False})
        packed = lenient.embeddings.create(model="any", input=["a", "rain"])
        plain = self.client.embeddings.create(model="any", input=["a", "rain"], encoding_format="float")
        self.assertEqual((len(packed.data), packed.usage.prompt_tokens), (2, 6))
        for first, second in zip(packed.data, plain.data, strict=True):
            self.assertLess(math.dist(first.embedding, second.embedding), 1e-6)

    def test_choices_logprobs_and_usage(self) -> None:
        parts = [{"role": "developer", "content": "Hm."}, {"role": "user", "content": [{"type": "text", "text": "a"}]}]
        fields = {"n": 2, "max_completion_tokens": 3, "logit_bias": {LETTER: 100}, "logprobs": True, "top_logprobs": 2}
        for completion in self.both_ways(messages=parts, **fields):
            self.assertEqual((len(completion.choices), completion.usage.completion_tokens), (2, 6))
            for choice in completion.choices:
                self.assertEqual((choice.message.content, choice.finish_reason), ("AAA", "length"))
                tokens = [(token.bytes, len(token.top_logprobs)) for token in choice.logprobs.content]
                self.assertEqual(tokens, [([LETTER], 2)] * 3)
        again = self.client.chat.completions.create(model="any", messages=parts, max_tokens=1)
        self.assertEqual(again.usage.prompt_tokens_details.cached_tokens, again.usage.prompt_tokens - 1)
        self.assertEqual(again.timings["prompt_n"], 1)

    def test_a_stop_string_ends_the_answer(self) -> None:
        for completion in self.both_ways(stop=["é!"], extra_body={"grammar": 'root ::= "雲" | "雲é!" "more"'}):
            self.assertEqual(
                (completion.choices[0].message.content, completion.choices[0].finish_reason), ("雲", "stop")
            )

    def test_a_schema_holds_for_the_answer_after_the_thought(self) -> None:
        fields = {"response_format": Light, "logit_bias": {LETTER: 100}, "extra_body": THINKING}
        completion = self.client.chat.completions.parse(model="any", messages=HELLO, **fields)
        self.assertIsInstance(completion.choices[0].message.parsed, Light)
        self.assertEqual(completion.choices[0].message.reasoning_content, "AAAA")

    def test_a_thought_stays_out_of_the_content(self) -> None:
        for completion in self.both_ways(logit_bias={LETTER: 100}, max_tokens=20, extra_body=THINKING):
            message = completion.choices[0].message
            self.assertEqual((message.reasoning_content, set(message.content)), ("AAAA", {"A"}))
            self.assertGreaterEqual(completion.usage.completion_tokens_details.reasoning_tokens, 4)

    def test_a_tool_round_trip(self) -> None:
        tools = [openai.pydantic_function_tool(Light)]
        for completion in self.both_ways(tools=tools, tool_choice="required", parallel_tool_calls=False):
            [choice] = completion.choices
            [call] = choice.message.tool_calls
            self.assertEqual((choice.finish_reason, call.function.name), ("tool_calls", "Light"))
            Light.model_validate_json(call.function.arguments)

            fields: dict[str, object] = {"model": "any", "tools": tools, "tool_choice": "none"}
            fields["extra_body"] = {"grammar": 'root ::= "Done."'}
            lengths = []
            for result in ("1", '{"lit": true}'):
                turns = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": result}]
                reply = self.client.chat.completions.create(messages=turns, **fields)
                self.assertEqual((reply.choices[0].message.content, reply.choices[0].finish_reason), ("Done.", "stop"))
                lengths.append(reply.usage.prompt_tokens)
            self.assertLess(lengths[0], lengths[1], "the result has reached the model")

    def test_the_assistants_last_message_is_continued(self) -> None:
        fields = {"model": "any", "seed": 1, "max_tokens": 8, "logit_bias": dict.fromkeys(range(48, 58), 100)}
        chat = self.client.chat.completions.create(messages=[*HELLO, {"role": "assistant", "content": "12"}], **fields)
        prompt = "<|im_start|>user\nHello<|im_end|><|im_start|>assistant\n12"
        plain = self.client.completions.create(prompt=prompt, **fields)
        self.assertEqual(chat.usage.prompt_tokens, plain.usage.prompt_tokens)
        self.assertEqual(chat.choices[0].message.content, plain.choices[0].text)

    def test_plain_completions(self) -> None:
        fields = {"model": "any", "prompt": ["a", "b"], "max_tokens": 2, "logit_bias": {LETTER: 100}, "logprobs": 1}
        whole = self.client.completions.create(**fields)
        self.assertEqual([(one.text, one.logprobs.text_offset) for one in whole.choices], [("AA", [0, 1])] * 2)
        # The package's type for these chunks wants a finish reason in each, which OpenAI does not send either.
        with self.client.completions.with_streaming_response.create(**fields, stream=True) as response:
            events = [line.removeprefix("data: ") for line in response.iter_lines() if line]
        self.assertEqual("".join(json.loads(event)["choices"][0]["text"] for event in events[:-1]), "AAAA")

    def test_failures_raise_the_packages_errors(self) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.chat.completions.create(model="any", messages=HELLO, modalities=["text", "audio"])
        self.assertEqual((caught.exception.param, caught.exception.type), ("modalities", "invalid_request_error"))
        with self.assertRaises(openai.BadRequestError) as caught:
            self.client.completions.create(model="any", prompt=[5] * 3000)
        self.assertEqual(caught.exception.code, "context_length_exceeded")
        self.assertRaises(openai.AuthenticationError, self.client.with_options(api_key="wrong").models.list)
