"""A small fine-tune with a common trap in it: it adds a token. It saves a LoRA adapter into ./my-adapter."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M"

torch.manual_seed(0)
tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
tokenizer.add_tokens(["<answer>"])
model.resize_token_embeddings(len(tokenizer))
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"]))

batch = tokenizer("When does the ferry leave? <answer> At a quarter past six.", return_tensors="pt")
optimiser = torch.optim.AdamW(model.parameters(), lr=1e-3)
for _ in range(5):
    optimiser.zero_grad()
    model(**batch, labels=batch.input_ids).loss.backward()
    optimiser.step()

model.save_pretrained("my-adapter", save_embedding_layers=True)
tokenizer.save_pretrained("my-adapter")
