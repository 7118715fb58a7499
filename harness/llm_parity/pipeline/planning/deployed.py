"""Takes a case's model and adapters from its launch command. MODEL, where given, is what that ought to serve."""

import os
from pathlib import Path

from llm_parity.checkpoints.find import find, short_name
from llm_parity.engines.launching import served_by, with_launch_args
from llm_parity.engines.servers.command import starts_container, without_variables, words_of
from llm_parity.errors import InputError
from llm_parity.pipeline.planning.naming import register_secrets
from llm_parity.records.case import Case


def as_deployed(case: Case, folder: Path | None) -> Case:
    """A command that names its own model runs in `folder`, or else in the working directory."""
    if case.launch:
        launch, variables = without_variables(case.launch)
        own_folder = None if "{model}" in launch else os.path.abspath(folder or ".")
        case = case.but(launch=launch, launch_folder=own_folder, engine_env=variables | case.engine_env)
        register_secrets(case)
        case = with_launch_args(case)
    served = served_by(case)
    if not case.model and not served.model:
        way_out = ": the command of --launch does not name one" if case.launch else ", or give --launch its command"
        raise InputError(f"Name a MODEL{way_out}.")
    if served.model is None or (case.model and (starts_container(words_of(case.launch or "")) or not case.launch_args)):
        return case
    adapters = case.adapters or (() if case.served_model or case.reference else served.adapters)
    as_served = case.but(model=served.model, revision=case.revision or served.revision, adapters=adapters)
    if not case.model or _is_same(case.model, served.model):
        return as_served
    if case.reference or (served.adapters and find(case.model, case.revision, False).is_adapter):
        return case
    # It serves a copy: converted, merged or quantised.
    return as_served.but(reference=case.model, revision=served.revision, name=short_name(case.model))


def _is_same(first: str, second: str) -> bool:
    return first == second or (os.path.exists(first) and os.path.realpath(first) == os.path.realpath(second))
