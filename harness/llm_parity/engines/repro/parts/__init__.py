"""The code that goes into repro.py. A script gets only the definitions that it uses, and runs without llm-parity."""
