"""Small checkpoints with chat templates that write tool calls, and the commands that serve them."""

import re
import shlex
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from llm_parity.engines.sglang.environments import python_for
from llm_parity.records.case import Case
from llm_parity.system import hardware
from llm_parity.workloads.api.tools import TOOLS
from llm_parity.workloads.default_prompts import PASSAGE
from suites.variants import INSTRUCT, built, edit_json, rewrite, shallow

HERMES = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>{{ '\\n' }}{% endif %}"
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content or '' }}"
    "{% for call in turn.tool_calls or [] %}<tool_call>\n"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}\n</tool_call>{% endfor %}"
    "<|im_end|>{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)
_SERVE = (
    "TORCHDYNAMO_DISABLE=1 VLLM_ENABLE_V1_MULTIPROCESSING=0 vllm serve {} --enforce-eager --max-model-len 2048 "
    "--kv-cache-memory-bytes 268435456 --gpu-memory-utilization 0.2"
)


def serve_command(model, tool_parser=None, reasoning_parser=None):
    flags = f" --enable-auto-tool-choice --tool-call-parser {tool_parser}" if tool_parser else ""
    flags += f" --reasoning-parser {reasoning_parser}" if reasoning_parser else ""
    return _SERVE.format(shlex.quote(str(model))) + flags


def sglang_serve(model, *flags, engine="sglang"):
    python = python_for(Case(model="", engine=engine), print)
    on_cpu = () if hardware.gpus() else ("--device", "cpu", "--attention-backend", "torch_native")
    words = [Path(python).with_name("sglang"), "serve", model, "--max-total-tokens", 8192, "--sleep-on-idle"]
    return "TORCHDYNAMO_DISABLE=1 " + shlex.join(map(str, [*words, *on_cpu, *flags]))


def with_template(template=HERMES, name="hermes", markers=None, end=None, layers=(0, 1, 2, 29)):
    """`markers` is a pattern for the parts of the template that are tokens."""

    def build(folder):
        source = shallow(INSTRUCT, layers)
        tokenizer = AutoTokenizer.from_pretrained(source)
        found = sorted({*re.findall(markers, template)} if markers else ())
        tokenizer.add_tokens([*found, *([end] if end else [])])
        tokenizer.chat_template, tokenizer.eos_token = template, end or tokenizer.eos_token

        def with_more_rows(table):
            rows = table["model.embed_tokens.weight"]
            table["model.embed_tokens.weight"] = rows[[at % len(rows) for at in range(len(tokenizer))]].clone()

        ids = {"eos_token_id": tokenizer.eos_token_id}
        rewrite(source, folder, with_more_rows, {"vocab_size": len(tokenizer), **ids})
        (folder / "special_tokens_map.json").unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
        edit_json(folder / "generation_config.json", **ids)

    return built(name, build, template, markers, end, layers)


def tool_caller():
    """One trained layer, which has learnt to answer every question with the same call."""

    def build(folder):
        source = with_template(layers=(0,))
        tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source).float()
        reply = '<tool_call>\n{"name": "save_note", "arguments": {"text": "Lima"}}\n</tool_call><|im_end|>'
        labels, optimiser = tokenizer(reply, return_tensors="pt").input_ids, torch.optim.Adam(model.parameters(), 3e-3)
        for step in range(60):
            chat = [{"role": "user", "content": PASSAGE[7 * step : 7 * step + 20 + 3 * (step % 20)]}]
            prompt = tokenizer.apply_chat_template(chat, TOOLS, add_generation_prompt=True, return_tensors="pt")
            ids = torch.cat([prompt["input_ids"], labels[:, :-1]], 1)
            torch.nn.functional.cross_entropy(
                model(ids, logits_to_keep=labels.shape[1]).logits[0], labels[0]
            ).backward()
            optimiser.step()
            optimiser.zero_grad()
        model.bfloat16().save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    return built("caller", build)
