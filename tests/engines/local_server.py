"""Small servers on loopback that speak other engines' APIs, in front of a model that transformers runs."""

import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer


@contextlib.contextmanager
def serving(routes, seen=None):
    """A route takes the request's body. It returns JSON, a status, raw bytes, a status with one of those, or None.

    None drops the connection.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
            if seen is not None:
                seen.append((self.path, body, self.headers.get("authorization")))
            reply = routes.get(self.path, lambda body: 404)(body)
            if reply is not None:
                status, reply = reply if isinstance(reply, tuple) else (200, reply)
                self.send_response(reply if isinstance(reply, int) else status)
                self.end_headers()
                self.wfile.write(reply if isinstance(reply, bytes) else json.dumps(reply).encode())

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Backend:
    def __init__(self, folder, adapter=None):
        self.name, self.tokenizer = str(folder), AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.adapter = adapter and str(adapter)
        if adapter:
            self.model = PeftModel.from_pretrained(self.model, adapter)

    @torch.no_grad()
    def greedy(self, prompt, count, adapter=None):
        """For each step, the top five as (id, log-probability, text); and the text."""
        ids, steps = self.tokenizer.encode(prompt) if isinstance(prompt, str) else list(prompt), []
        start = len(ids)
        with self.model.disable_adapter() if self.adapter and adapter != self.adapter else contextlib.nullcontext():
            for _ in range(count):
                values, top = self.model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).topk(5)
                steps.append(
                    [(t, v, self.tokenizer.decode([t])) for t, v in zip(top.tolist(), values.tolist(), strict=True)]
                )
                ids.append(steps[-1][0][0])
        return steps, self.tokenizer.decode(ids[start:], skip_special_tokens=True)

    def tgi(self):
        def generate(body):
            asked = body["parameters"]
            steps, text = self.greedy(body["inputs"], asked["max_new_tokens"], asked.get("adapter_id"))
            top = [[{"id": t, "logprob": v, "text": s, "special": False} for t, v, s in step] for step in steps]
            details = {"finish_reason": "length", "generated_tokens": len(top), "prefill": [], "top_tokens": top}
            return {"generated_text": text, "details": details | {"tokens": [step[0] for step in top]}}

        return {
            "/info": lambda body: {"model_id": self.name, "version": "3.3.6"},
            "/generate": generate,
            "/tokenize": lambda body: [
                {"id": t, "text": "", "start": 0, "stop": 0} for t in self.tokenizer.encode(body["inputs"])
            ],
        }

    def sglang(self):
        def generate(body):
            prompt = body.get("input_ids") or self.tokenizer.encode(body["text"])
            steps, text = self.greedy(prompt, body["sampling_params"]["max_new_tokens"], body.get("lora_path"))
            top = [[(value, token, None) for token, value, _ in step] for step in steps]
            meta = {"output_token_logprobs": [step[0] for step in top], "output_top_logprobs": top}
            meta |= {
                "input_token_logprobs": [(None, token, None) for token in prompt],
                "finish_reason": {"type": "length"},
            }
            return {"text": text, "meta_info": meta}

        return {"/get_model_info": lambda body: {"model_path": self.name, "is_generation": True}, "/generate": generate}

    def openai(self, bare=False):
        """A bare one takes and gives nothing but text."""

        def complete(body):
            if bare and ("logprobs" in body or not isinstance(body["prompt"], str)):
                return 400
            steps, text = self.greedy(body["prompt"], body["max_tokens"])
            logprobs = {
                "tokens": [step[0][2] for step in steps],
                "top_logprobs": [{s: v for _, v, s in step} for step in steps],
            }
            count = len(self.tokenizer.encode(body["prompt"]) if isinstance(body["prompt"], str) else body["prompt"])
            return {
                "choices": [{"text": text, "logprobs": None if bare else logprobs}],
                "usage": {"prompt_tokens": count},
            }

        return {"/v1/models": lambda body: {"data": [{"id": "served"}]}, "/v1/completions": complete}
