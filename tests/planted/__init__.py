"""Options that plant faults in a real vLLM, through a plugin. The product knows nothing of them."""

from pathlib import Path

SITE = Path(__file__).parent / "site"
ENVIRONMENT = {"PYTHONPATH": str(SITE)}


def fault(kind, **settings):
    return {"kind": kind, **settings}


def planted(*faults, **engine_arguments):
    """The faults travel as an engine argument, so that one import of vLLM serves every test."""
    arguments = {"additional_config": {"planted": list(faults)}} if faults else {}
    return {"engine_env": ENVIRONMENT, "engine_arg": arguments | engine_arguments}
