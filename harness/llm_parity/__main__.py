from llm_parity.cli.main import main

main()
