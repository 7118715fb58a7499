"""The options that several commands share."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

Command = Callable[..., None]


def option(text: str, metavar: str | None = None, *flags: str) -> Any:
    return typer.Option(*flags, help=text, metavar=metavar, show_default=False)


Model = Annotated[str, typer.Argument(help="A hub id, a folder, an adapter's folder or a GGUF file.", metavar="MODEL")]
ServedOrNamed = Annotated[
    str | None,
    typer.Argument(
        help="A hub id, a folder, an adapter's folder or a GGUF file. With --launch, by default the command's.",
        metavar="[MODEL]",
        show_default=False,
    ),
]
RunDir = Annotated[Path, typer.Argument(help="A run folder.", metavar="RUN_DIR")]
CaseId = Annotated[str | None, option("A case's id, or part of it. Default: the one that failed.", "ID", "--case")]
TrustRun = Annotated[bool, option("Run what a run folder from elsewhere says to run.", None, "--trust-run")]
Revision = Annotated[str | None, option("A branch, tag or commit on the hub.", "REV")]
Trust = Annotated[bool, option("Allow the checkpoint's own Python code to run.", None, "--trust-remote-code")]
Format = Annotated[
    list[str] | None,
    option(
        "as-is (default), safetensors, sharded, bin, bnb-nf4, bnb-int8, bnb-inflight, lora, gguf, gguf-q8_0, "
        "gguf-q4_0; fp8, w8a8, w4a16, awq, gptq, or those five as quantised; or all.",
        "F,...",
    ),
]
Adapter = Annotated[list[str] | None, option("A PEFT adapter to serve on MODEL. May be repeated.", "PATH")]
Base = Annotated[str | None, option("An adapter's base, in place of the one that it names.", "MODEL")]
Reference = Annotated[str | None, option("The original of a converted, merged or quantised MODEL.", "MODEL")]
ReferenceFormat = Annotated[str | None, option("The reference's format; bnb-nf4 is what QLoRA ran.", "F")]
ReferenceDevice = Annotated[str | None, option("cpu or cuda:N. Default: the GPU, if it has room.", "D")]
Engine = Annotated[
    str | None,
    option("vllm (default), vllm==VERSION, vllm@WHEEL, sglang, transformers, llama.cpp, or a server's URL.", "SPEC"),
]
EnginePython = Annotated[str | None, option("An interpreter that has the engine, or a wrapper script.", "PATH")]
EngineArg = Annotated[list[str] | None, option("An argument for the engine. May be repeated.", "KEY=VALUE")]
EngineEnv = Annotated[list[str] | None, option("An environment variable for it. May be repeated.", "KEY=VALUE")]
ServedModel = Annotated[str | None, option("The model's or adapter's name on a server.", "NAME")]
Launch = Annotated[str | None, option("The command that starts your server, as it is.", "CMD")]
Dtype = Annotated[list[str] | None, option("bfloat16, float16 or float32. Default: as engines choose.", "D,...")]
Scenario = Annotated[
    list[str] | None,
    option(
        "standard (default), plain, long, chat, stop, batch, prefix-cache, chunked-prefill, mixed-adapters, sampled, "
        "compiled, prompt-logprobs, adapter-reload, speculative, pressure, multi-turn, weight-reload, images; "
        "for a server, tools, streaming, structured, sampling; or all.",
        "S,...",
    ),
]
Prompts = Annotated[Path | None, option("Text with one prompt a line; or JSON, CSV, TSV, Parquet or YAML.", "FILE")]
MaxTokens = Annotated[int | None, option("Tokens to generate for each prompt. Default: 32.", "N")]
Require = Annotated[
    list[str] | None, option("Checks that must run, or all, or available; else inconclusive.", "CHECK,...")
]
NoInstall = Annotated[bool, option("Never build an environment for the engine.", None, "--no-install")]
Timeout = Annotated[float | None, option("Seconds to wait for each answer of the engine. Default: 900.", "S")]
Out = Annotated[Path | None, option("The run folder. Default: a new one under reports/.", "DIR")]


FOR_THE_ENGINE = ("engine", "engine_python", "engine_arg", "engine_env", "no_install")


def with_options_of(source: Command, *only: str) -> Callable[[Command], Command]:
    """Gives a command another's options, or `only` these. It receives those that it does not name as keywords."""

    def decorate(command: Command) -> Command:
        declared = {name: p for name, p in inspect.signature(command).parameters.items() if p.kind is not p.VAR_KEYWORD}
        theirs = {name: p for name, p in inspect.signature(source).parameters.items() if name in only or not only}
        every = declared | theirs if only else theirs | declared
        command.__signature__ = inspect.Signature(list(every.values()))  # type: ignore[attr-defined]
        command.__annotations__ = {name: parameter.annotation for name, parameter in every.items()}
        return command

    return decorate


def given(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a command's arguments that are options of `check`, and were set."""
    from llm_parity.pipeline.planning.options import Options

    return {
        name: value
        for name, value in arguments.items()
        if name in Options.__dataclass_fields__ and value is not None and value is not False and value != []
    }
