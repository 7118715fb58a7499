"""What transformers, PEFT and bitsandbytes compute."""
