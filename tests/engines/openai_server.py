"""An OpenAI-compatible server in the test's own process. It is healthy, unless a test changes what goes in or out."""

import functools

from tests.engines.local_server import Backend


class OpenAiServer:
    def __init__(self, folder, logprobs=True):
        backend = Backend(folder)
        self.tokenizer, self.gives_logprobs = backend.tokenizer, logprobs
        self._greedy = functools.cache(backend.greedy)  # Most tests send the same prompts.

    def routes(self, asked=lambda body: body, answered=lambda choice, body: choice):
        """`asked` changes each request, and `answered` each reply."""

        def complete(body):
            ids = self._ids(asked(body)["prompt"])
            return {"choices": [answered(self._choice(ids, asked(body)), body)], "usage": {"prompt_tokens": len(ids)}}

        return {
            "/v1/models": lambda body: {"data": [{"id": "served"}]},
            "/v1/completions": complete,
            "/v1/chat/completions": lambda body: {"usage": {"prompt_tokens": len(self.chat_ids(body["messages"]))}},
        }

    def chat_ids(self, messages):
        return self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)

    def _ids(self, prompt):
        return self.tokenizer.encode(prompt) if isinstance(prompt, str) else prompt

    def _added(self, before, tokens):
        return self.tokenizer.decode([*before, *tokens])[len(self.tokenizer.decode(before)) :]

    def _choice(self, prompt, body):
        steps, _ = self._greedy(tuple(prompt), body["max_tokens"])
        ids, names, tops, finish = [], [], [], "length"
        for step in steps:
            named = [(self._added([*prompt, *ids], [token]), value) for token, value, _ in step]
            ids.append(step[0][0])
            names.append(named[0][0])
            tops.append(dict(reversed(named)))
            text = self._added(prompt, ids)
            if cuts := [text.index(stop) for stop in body.get("stop", ()) if stop in text]:
                text, finish = text[: min(cuts)], "stop"
                break
        logprobs = {"tokens": names, "top_logprobs": tops} if self.gives_logprobs else None
        return {"text": text, "logprobs": logprobs, "finish_reason": finish}
